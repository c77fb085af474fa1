"""Reads the tensors of a module's call, and holds them to what the module was built for."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from te_attn._arguments.given import Given
from te_attn._arguments.inputs import read_inputs
from te_attn._arguments.qkv import Sizes, read_qkv
from te_attn._backends.base import Inputs
from te_attn._inference import step_lengths
from te_attn._options import Options


class Layer(NamedTuple):
    """What a module's attributes say of its tensors."""

    head_qk: int
    head_v: int
    total_heads: int
    kv_heads: int  # on this rank
    tp_size: int
    tp_rank: int | None  # None until there is a group
    attention_type: str
    softmax_type: str


def read_layer_call(
    options: Options,
    attributes: Any,
    arguments: Any,
    inference_params: object = None,
    shards: int = 1,
) -> tuple[Inputs, Options]:
    layer, given = Layer._make(attributes), Given._make(arguments)
    q, k, v, sizes, options = read_qkv(*given.qkv, options)
    _check_heads(layer, sizes)
    lengths = given.lengths
    if inference_params is not None:
        if shards > 1:
            raise ValueError("inference_params is set; expected no cp_group")
        lengths = step_lengths(inference_params, lengths, sizes, options)
    stored, options = read_inputs(
        (q, k, v),
        sizes,
        options,
        attention_mask=given.attention_mask,
        is_self=layer.attention_type == "self",
        lengths=lengths,
        max_seqlens=given.max_seqlens,
        bias=given.bias,
        slopes=given.slopes,
        sink=None if layer.softmax_type == "vanilla" else _sink(given.sink, q, sizes),
        shards=shards,
    )
    return stored, _as_shard_of_heads(layer, options) if layer.tp_size > 1 else options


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


def _sink(softmax_offset: Tensor | None, q: Tensor, sizes: Sizes) -> Tensor:
    if softmax_offset is None:
        return q.new_zeros(sizes.heads, dtype=torch.float32)
    # Transformer Engine creates it on the GPU, so its callers may never have moved the module.
    return softmax_offset.to(q.device)


def _as_shard_of_heads(layer: Layer, options: Options) -> Options:
    if layer.tp_rank is None:
        raise RuntimeError(
            f"tp_size is {layer.tp_size} and there is no tp_group; "
            "call set_tensor_parallel_group first"
        )
    first_head = layer.tp_rank * (layer.total_heads // layer.tp_size)
    return options._replace(head_offset=first_head, total_heads=layer.total_heads)
