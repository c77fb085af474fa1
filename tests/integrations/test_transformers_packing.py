"""Documents that share a row give what each gives alone, however the packing is announced."""

import pytest
import torch
from small_models import SMALL
from torch.nn.functional import pad

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.usefixtures("registered", "fresh_compiler")

FAMILIES = {
    "qwen3": {},
    "mistral": {"sliding_window": 4},
    "llama4_text": {"attention_chunk_size": 5, "moe_layers": [], "intermediate_size_mlp": 64},
}


def packed(family, with_lengths=False):
    """A model on te_attn, a collated batch, and the logits of its documents alone under eager."""
    config = transformers.AutoConfig.for_model(family, head_dim=16, **SMALL, **FAMILIES[family])
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    documents = torch.randint(2, 96, (24,)).split([13, 1, 10])
    expected = torch.cat([model.train()(document[None]).logits for document in documents], 1)
    model.set_attn_implementation("te_attn")
    collator = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=with_lengths)
    batch = collator([{"input_ids": document.tolist()} for document in documents])
    del batch["labels"]
    return model, batch, expected


@pytest.mark.parametrize("mask", [None, torch.ones(1, 24)], ids=["no_mask", "all_ones"])
@pytest.mark.parametrize("family", FAMILIES)
def test_positions_separate_documents_beside_a_cache(family, mask, problems):
    model, batch, expected = packed(family)
    torch.testing.assert_close(model(**batch, attention_mask=mask, use_cache=True).logits, expected)
    assert problems[-1].q_format == "thd"


def test_positions_separate_documents_in_some_rows_only():
    model, batch, expected = packed("qwen3")
    tokens = batch["input_ids"]
    positions = torch.cat([batch["position_ids"], torch.arange(24)[None]])
    logits = model(tokens.expand(2, -1), position_ids=positions, use_cache=True).logits
    torch.testing.assert_close(logits, torch.cat([expected, model(tokens).logits]))


def test_positions_that_skip_ahead_are_one_document_beside_a_cache():
    model, batch, _ = packed("qwen3")
    batch["position_ids"] = 3 * torch.arange(24)[None]
    logits = model(**batch, use_cache=True).logits
    model.set_attn_implementation("eager")
    torch.testing.assert_close(logits, model(**batch, use_cache=True).logits)


def test_a_callers_own_mask_overrides_the_positions():
    model, batch, _ = packed("qwen3")
    mask = torch.full((1, 1, 24, 24), -1e30).triu(1)
    logits = model(**batch, attention_mask=mask).logits
    model.set_attn_implementation("eager")
    torch.testing.assert_close(logits, model(**batch, attention_mask=mask).logits)


@pytest.mark.parametrize(("family", "use_cache"), [("llama4_text", True), ("mistral", False)])
def test_compiled_positions_separate_documents_or_are_refused(family, use_cache, problems):
    model, batch, expected = packed(family)
    model.compile(fullgraph=True, backend="eager")
    torch.testing.assert_close(model(**batch, use_cache=use_cache).logits, expected)
    assert {problem.q_format for problem in problems} == {"thd"}
    with pytest.raises(RuntimeError, match="pass no attention_mask"):
        model(**batch, attention_mask=torch.ones(1, 24))


@pytest.mark.parametrize("with_bounds", [True, False])
@pytest.mark.parametrize("family", FAMILIES)
def test_lengths_separate_documents(family, with_bounds):
    model, batch, expected = packed(family, with_lengths=True)
    if not with_bounds:
        del batch["max_length_q"], batch["max_length_k"]
    torch.testing.assert_close(model(**batch, use_cache=True).logits, expected)


@pytest.mark.parametrize("sides", [(0, 3), (3, 0)], ids=["right", "left"])
@pytest.mark.parametrize("family", ["mistral", "llama4_text"])
def test_lengths_separate_documents_in_a_padded_row(family, sides):
    model, batch, expected = packed(family, with_lengths=True)
    batch["attention_mask"] = torch.ones(1, 24)
    for name in ("input_ids", "position_ids", "attention_mask"):
        batch[name] = pad(batch[name], sides)
    logits = model(**batch).logits
    torch.testing.assert_close(logits[:, batch["attention_mask"][0] == 1], expected)


def test_lengths_apply_on_top_of_a_callers_boolean_mask():
    model, batch, expected = packed("qwen3", with_lengths=True)
    causal = torch.ones(1, 1, 24, 24, dtype=torch.bool).tril()
    torch.testing.assert_close(model(**batch, attention_mask=causal).logits, expected)


@pytest.mark.parametrize("family", ["qwen3", "llama4_text"])
def test_compiled_lengths_separate_documents_beside_a_mask(family):
    model, batch, expected = packed(family, with_lengths=True)
    model.compile(fullgraph=True, backend="eager")
    torch.testing.assert_close(model(**batch, attention_mask=torch.ones(1, 24)).logits, expected)


@pytest.mark.parametrize("use_cache", [True, False])
def test_a_model_that_reads_its_mask_finds_the_documents_apart(use_cache):
    model, batch, _ = packed("llama4_text")
    for layer in model.model.layers:
        layer.register_forward_pre_hook(
            lambda _, args, kwargs: (
                args,
                {**kwargs, "attention_mask": kwargs["attention_mask"] + 0},
            ),
            with_kwargs=True,
        )
    model.config.layer_types = ["full_attention"] * 2  # 5.17 counts a mask's chunks along the row
    documents = batch["input_ids"].split([13, 1, 10], 1)
    expected = torch.cat([model(document).logits for document in documents], 1)
    torch.testing.assert_close(model(**batch, use_cache=use_cache).logits, expected)
