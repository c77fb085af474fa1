"""Jagged nested tensors as packed sequences. Nothing is padded, copied or read on the host."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from te_attn import attention
from te_attn._torch.internals import known_length_bounds, ragged_axis


def attend_jagged(query: Any, key: Any, value: Any, enable_gqa: bool, **keywords: Any) -> Tensor:
    """Over [batch, heads, ragged length, head size]. The `keywords` go to `te_attn.attention`."""
    _check(enable_gqa, query=query, key=key, value=value)
    shortest, longest = known_length_bounds(query)
    out = attention(
        *[tensor.transpose(1, 2).values() for tensor in (query, key, value)],
        qkv_format="thd",
        attention_type="cross",
        cu_seqlens_q=_cumulative_lengths(query),
        cu_seqlens_kv=_cumulative_lengths(key),
        cu_seqlens_q_padded=None if query.lengths() is None else query.offsets(),
        cu_seqlens_kv_padded=None if key.lengths() is None else key.offsets(),
        max_seqlen_q=longest,
        max_seqlen_kv=known_length_bounds(key)[1],
        **keywords,
    )
    values = out.unflatten(-1, (query.size(1), value.size(-1)))
    return torch.nested.nested_tensor_from_jagged(
        values, query.offsets(), query.lengths(), min_seqlen=shortest, max_seqlen=longest
    ).transpose(1, 2)


def _cumulative_lengths(jagged: Any) -> Tensor:
    """Only a tensor with gaps between its sequences has lengths as well as offsets."""
    lengths = jagged.lengths()
    return jagged.offsets() if lengths is None else torch.cat([lengths[:1] * 0, lengths.cumsum(0)])


def _check(enable_gqa: bool, **tensors: Any) -> None:
    for name, tensor in tensors.items():
        if tensor.layout != torch.jagged:
            raise TypeError(
                f"{name} has layout {tensor.layout}; with nested tensors, expected torch.jagged "
                "for query, key and value"
            )
        if tensor.dim() != 4 or ragged_axis(tensor) != 2:
            raise ValueError(
                f"{name} has {tensor.dim()} axes, of which axis {ragged_axis(tensor)} is ragged; "
                "expected [batch, heads, ragged length, head size]"
            )
    query, key, value = tensors.values()
    if key.size(1) not in (1, query.size(1)) and not enable_gqa:
        raise ValueError(
            f"key has {key.size(1)} heads; expected query's {query.size(1)}, or enable_gqa=True"
        )
    if key.size(2) != value.size(2):
        raise ValueError("key and value have ragged lengths of their own; expected shared offsets")
