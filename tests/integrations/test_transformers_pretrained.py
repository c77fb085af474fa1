"""Pretrained models from the hub give what they give under `eager`."""

import pytest
import torch

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.hub

GPT2 = ("distilbert/distilgpt2", "AutoModelForCausalLM")
BERT = ("sentence-transformers/all-MiniLM-L6-v2", "AutoModel")
T5 = ("google-t5/t5-small", "AutoModelForSeq2SeqLM")
TEXTS = [
    "translate English to German: The harbour was quiet, and the boats lay still in the fog.",
    "translate English to French: Good morning.",
    "summarize: Rain fell all week, so the river rose.",
]


@pytest.fixture(scope="module")
def pair(request, registered):
    """The model under eager and under te_attn, and its tokenizer."""
    name, kind = request.param
    load = getattr(transformers, kind).from_pretrained
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return *(load(name, attn_implementation=each) for each in ("eager", "te_attn")), tokenizer


def on(*models):
    ids = [name.split("/")[1] for name, _ in models]
    return pytest.mark.parametrize("pair", models, ids=ids, indirect=True)


def training_step(model, batch):
    """The logits or hidden states of real tokens, and every gradient."""
    real = batch["attention_mask"].bool()
    if model.can_generate():
        result = model(**batch, labels=batch["input_ids"].masked_fill(~real, -100))
        states, loss = result.logits[real], result.loss
    else:
        states = model(**batch).last_hidden_state[real]
        loss = states.sin().mean()
    model.zero_grad()
    loss.backward()
    return states, {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


@on(GPT2, BERT, T5)
def test_outputs_and_gradients(pair, problems):
    eager, ours, tokenizer = pair
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
    expected_states, expected = training_step(eager, batch)
    states, gradients = training_step(ours, batch)

    torch.testing.assert_close(states, expected_states, rtol=1e-4, atol=1e-4)
    assert gradients.keys() == expected.keys()
    # A key's bias has a gradient of exactly 0 but for rounding, hence the floor.
    floor = 1e-6 * max(gradient.norm() for gradient in expected.values())
    for name, gradient in expected.items():
        assert (gradients[name] - gradient).norm() <= 1e-3 * gradient.norm() + floor, name
    assert problems and all(problem.mask_type != "arbitrary" for problem in problems)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@on(GPT2, T5)
def test_greedy_generation_from_a_left_padded_batch(pair, cache, problems):
    *models, tokenizer = pair
    batch = tokenizer(TEXTS, padding=True, padding_side="left", return_tensors="pt")
    settings = {"max_new_tokens": 12, "do_sample": False, "pad_token_id": tokenizer.pad_token_id}
    expected, tokens = (
        model.generate(**batch, **settings, cache_implementation=cache) for model in models
    )
    assert torch.equal(tokens, expected)
    assert problems and all(problem.mask_type != "arbitrary" for problem in problems)
