"""Generate from a left-padded batch with a pretrained model, and compare with eager attention.

Needs transformers, and downloads the model unless it is cached. An argument names another model.
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from te_attn.integrations.transformers import register

PROMPTS = ["The harbour was quiet, and the boats", "Attention is"]


def main(name: str = "distilbert/distilgpt2") -> None:
    register()
    device, dtype = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
    model = AutoModelForCausalLM.from_pretrained(name, attn_implementation="te_attn", dtype=dtype)
    model.to(device)
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

    batch = tokenizer(PROMPTS, padding=True, return_tensors="pt").to(device)
    settings = {"max_new_tokens": 12, "do_sample": False, "pad_token_id": tokenizer.pad_token_id}
    tokens = model.generate(**batch, **settings)
    for text in tokenizer.batch_decode(tokens, skip_special_tokens=True):
        print(repr(text))

    model.set_attn_implementation("eager")
    same = torch.equal(tokens, model.generate(**batch, **settings))
    print(f"Eager attention gives {'the same' if same else 'other'} tokens.")


if __name__ == "__main__":
    main(*sys.argv[1:])
