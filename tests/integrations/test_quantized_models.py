"""What rounding q and k to int8 does to real models.

Their heads have 64 channels, where `fp8=True` stays in 16 bits. So this applies the kernels'
rounding in plain torch, which tests/backends/test_eight_bit_kernels.py shows to be the same.
"""

import doctest
import inspect

import pytest
import torch
from torch.nn.functional import kl_div, scaled_dot_product_attention

from harness.quantizer import quantized_keys, quantized_queries

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.hub
TOKENS = 1024


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"])
@torch.no_grad()
def test_next_token_distributions_barely_move(name):
    errors = []

    def attend(module, q, k, v, *_, scaling=None, **__):
        named = {"is_causal": True, "enable_gqa": True, "scale": scaling}
        out = exact = scaled_dot_product_attention(q, k, v, **named)
        if quantizes:
            q, k = quantized_queries(q.transpose(1, 2)), quantized_keys(k.transpose(1, 2))
            out = scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v, **named)
            errors.append(float((out - exact).norm() / exact.norm()))
        return out.transpose(1, 2), None

    transformers.AttentionInterface.register("rounded", attend)
    load = transformers.AutoModelForCausalLM.from_pretrained
    model = load(name, attn_implementation="rounded", dtype=torch.float32)
    text = "\n\n".join(
        inspect.getdoc(getattr(doctest, x)) for x in ("testmod", "testfile", "DocTestRunner")
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(text, truncation=True, max_length=TOKENS, return_tensors="pt").input_ids
    assert tokens.size(1) == TOKENS

    quantizes = False
    expected = model(tokens, use_cache=False).logits[0].log_softmax(-1)
    quantizes = True
    actual = model(tokens, use_cache=False).logits[0].log_softmax(-1)
    divergence = float(kl_div(actual, expected, reduction="batchmean", log_target=True))
    print(f"{name}: KL {divergence:.5f}, and at worst a layer is off by {max(errors):.1%}")
    assert 0 < divergence <= 0.002 and max(errors) <= 0.055
