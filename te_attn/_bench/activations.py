"""The queries, keys and values of a real model, captured once and then kept on disk."""

from __future__ import annotations

import doctest
import inspect
import os
from functools import cache
from typing import Any

import torch
from torch import Tensor

from te_attn._core.cache_root import cache_root

MODEL = "HuggingFaceTB/SmolLM2-135M"
TOKENS = 4096
EARLY_LAYER, LATE_LAYER = 2, 18


class NoActivationsError(Exception):
    """They are not in the cache, and the model cannot be loaded."""


def activations(layer: int) -> list[Tensor]:
    """q, k and v of one sequence, each [tokens, heads, d], as the layer's attention gets them."""
    path = cache_root() / "activations" / f"{MODEL.split('/')[1]}-layer{layer}.pt"
    if not path.exists():
        captured = _capture()[layer]
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{path.name}.{os.getpid()}")
        torch.save(captured, draft)
        draft.replace(path)
    try:
        return torch.load(path, weights_only=True)
    except Exception as error:  # torch.load has no exception of its own
        raise NoActivationsError(f"{path} is damaged; delete it ({error})") from error


@cache
def _capture() -> dict[int, list[Tensor]]:
    captured = {}

    def attend(module: Any, q: Tensor, k: Tensor, v: Tensor, *_: Any, **__: Any) -> Any:
        if module.layer_idx in (EARLY_LAYER, LATE_LAYER):
            captured[module.layer_idx] = [
                x[0].transpose(0, 1).bfloat16().contiguous() for x in (q, k, v)
            ]
        out = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, is_causal=True, enable_gqa=True
        )
        return out.transpose(1, 2), None

    try:
        import transformers

        transformers.AttentionInterface.register("te_attn_capture", attend)
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        model = transformers.AutoModel.from_pretrained(
            MODEL, attn_implementation="te_attn_capture", dtype=torch.float32
        )
    except (ImportError, OSError) as error:
        raise NoActivationsError(f"needs transformers and the model {MODEL} ({error})") from error
    del model.layers[LATE_LAYER + 1 :]
    text = english_text()
    tokens = tokenizer(text, truncation=True, max_length=TOKENS, return_tensors="pt").input_ids
    with torch.no_grad():
        model(tokens, use_cache=False)
    return captured


def english_text() -> str:
    """English prose that every Python has: doctest's docstrings, which are in the public domain."""
    members = [doctest, *(getattr(doctest, name) for name in doctest.__all__)]
    documented = (member for member in members if not isinstance(member, int))
    return "\n\n".join(inspect.getdoc(member) or "" for member in documented)
