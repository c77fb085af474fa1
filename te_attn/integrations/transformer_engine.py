"""Puts te_attn inside Transformer Engine's `TransformerLayer` and `MultiheadAttention`."""

from __future__ import annotations

from typing import Any, NoReturn

import transformer_engine.pytorch as te
from torch.nn import Module

import te_attn

__all__ = ["replace_attention"]

# The constructor's arguments that Transformer Engine 2.21 keeps under their own names.
_SETTINGS = (
    *("num_attention_heads", "num_gqa_groups", "attention_type", "layer_number", "name"),
    *("qkv_format", "attn_mask_type", "window_size", "bottom_right_diagonal"),
    *("attention_dropout", "softcap", "softmax_scale", "softmax_type", "return_max_logit"),
    *("tp_size", "tp_group"),
)
_CONTEXT_PARALLEL = (
    *("cp_group", "cp_global_ranks", "cp_stream", "cp_comm_type", "load_balancing_strategy"),
)


def replace_attention(model: Module) -> Module:
    """Swap every Transformer Engine `DotProductAttention` inside `model` for te_attn's.

    Each keeps its settings, its mode and its sink, which stays the same `Parameter`. If one cannot
    be swapped, this raises and none is. Returns `model`, or its replacement if it is itself one.
    """
    if not isinstance(model, Module):
        raise TypeError(f"model is of type {type(model).__name__}; expected a torch.nn.Module")
    places = {
        path: module
        for path, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, te.DotProductAttention)
    }
    if not places and not any(isinstance(m, te_attn.DotProductAttention) for m in model.modules()):
        raise ValueError(
            f"{type(model).__name__} holds no DotProductAttention of Transformer Engine's"
        )
    replacements = {module: _convert(path or "model", module) for path, module in places.items()}
    if model in replacements:
        return replacements[model]
    for path, module in places.items():
        model.set_submodule(path, replacements[module])
    return model


class _CoreAttention(te_attn.DotProductAttention):
    def forward(self, *arguments: Any, fp8_output: bool = False, **keywords: Any) -> Any:  # type: ignore[override]
        """`MultiheadAttention` asks for an FP8 output to save a cast, and takes 16 bits too."""
        return super().forward(*arguments, **keywords)

    def get_qkv_quantization_capabilities(self) -> NoReturn:
        """`MultiheadAttention` asks this under a custom recipe."""
        raise ValueError("fp8_mha is set in a custom recipe; expected fp8_dpa alone")


def _convert(path: str, theirs: Any) -> Module:
    if type(theirs) is not te.DotProductAttention:
        raise TypeError(
            f"{path} is a {type(theirs).__name__}, a subclass of DotProductAttention whose own "
            "behaviour would be lost. For Megatron-Core, use te_attn.integrations.megatron"
        )
    if missing := [name for name in _SETTINGS + _CONTEXT_PARALLEL if not hasattr(theirs, name)]:
        raise TypeError(f"{path} has no {', '.join(missing)}; expected Transformer Engine 2.21")
    # It does not keep `sequence_parallel`, whose one effect is that it takes no tracker.
    has_tracker = theirs.rng_states_tracker is not None
    ours = _CoreAttention(
        kv_channels=(
            theirs.hidden_size_per_attention_head_k,
            theirs.hidden_size_per_attention_head_v,
        ),
        get_rng_state_tracker=theirs.get_rng_state_tracker if has_tracker else None,
        **{name: getattr(theirs, name) for name in _SETTINGS},
    )
    ours.set_context_parallel_group(*(getattr(theirs, name) for name in _CONTEXT_PARALLEL))
    if theirs.softmax_type == "learnable":
        ours.softmax_offset = theirs.softmax_offset
    return ours.train(theirs.training)
