"""Reads the tensors of a module's call, and checks them against what the module was built for."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import torch

from te_attn._core.options import Options
from te_attn._torch.arguments.call import Checked, check_arguments
from te_attn._torch.arguments.qkv import Sizes
from te_attn._torch.arguments.scores import read_sink

# Options that no call can change. They too come as a bare tuple.
FIXED = ("softmax_scale", "return_max_logit", "backend", "precise", "batch_invariant")


class Layer(NamedTuple):
    """What a module was built for. `forward` gives a bare tuple of these, which is quicker."""

    head_qk: int
    head_v: int
    total_heads: int
    kv_heads: int  # on this rank
    tp_size: int
    tp_rank: int | None  # None until there is a group
    softmax_type: str


def check_layer_call(scalars: Mapping[str, Any], tensors: Mapping[str, Any]) -> Checked:
    """As `check_call`, with a `Layer` and the `FIXED` options among the scalars."""
    keywords = {**scalars, **tensors}
    keywords.update(zip(FIXED, keywords.pop("fixed"), strict=True))
    layer, softmax_offset = Layer(*keywords.pop("layer")), keywords.pop("softmax_offset")
    options, operands, changes, warnings, sizes = check_arguments(**keywords)
    _check_heads(layer, sizes)
    if layer.softmax_type != "vanilla":
        # It may be on any device: Transformer Engine creates it on the GPU, so its callers may
        # never have moved the module.
        operands = operands._replace(sink=read_sink(softmax_offset, sizes.heads, None))
        if softmax_offset is None:
            zeros = partial(torch.zeros, sizes.heads, dtype=torch.float32, device=operands.q.device)
            changes = [*changes, ("sink", lambda _: zeros())]
    if layer.tp_size > 1:
        options = _as_shard_of_heads(layer, options)
    return Checked(options, operands, changes, warnings, sizes)


def _check_heads(layer: Layer, sizes: Sizes) -> None:
    if sizes.head_qk != layer.head_qk or sizes.head_v != layer.head_v:
        raise ValueError(
            f"key_layer and value_layer have head sizes {(sizes.head_qk, sizes.head_v)}; "
            f"expected kv_channels, {(layer.head_qk, layer.head_v)}"
        )
    # Transformer Engine takes any number of query heads. A shard must know its place.
    if layer.tp_size > 1 and sizes.heads != layer.total_heads // layer.tp_size:
        raise ValueError(
            f"query_layer has {sizes.heads} heads; "
            f"expected num_attention_heads // tp_size, {layer.total_heads // layer.tp_size}"
        )
    if sizes.kv_heads != layer.kv_heads:
        raise ValueError(
            f"key_layer has {sizes.kv_heads} heads; "
            f"expected num_gqa_groups // tp_size, {layer.kv_heads}"
        )


def _as_shard_of_heads(layer: Layer, options: Options) -> Options:
    if layer.tp_rank is None:
        raise RuntimeError(
            f"tp_size is {layer.tp_size} and there is no tp_group; "
            "call set_tensor_parallel_group first"
        )
    first_head = layer.tp_rank * (layer.total_heads // layer.tp_size)
    return options._replace(head_offset=first_head, total_heads=layer.total_heads)
