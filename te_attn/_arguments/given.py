"""The arguments of a call that are or describe tensors, before any check."""

from __future__ import annotations

from typing import Any, NamedTuple


class Given(NamedTuple):
    """Callers pass a bare tuple, which is quicker to make: a known call never needs the names."""

    query_layer: Any
    key_layer: Any
    value_layer: Any
    qkv_layer: Any
    kv_layer: Any
    qkv_interleave_dim: Any
    cu_seqlens_q: Any
    cu_seqlens_kv: Any
    cu_seqlens_q_padded: Any
    cu_seqlens_kv_padded: Any
    max_seqlen_q: Any
    max_seqlen_kv: Any
    attention_mask: Any
    bias: Any
    slopes: Any
    sink: Any

    @property
    def qkv(self) -> tuple[Any, Any, Any, Any, Any, Any]:
        return self[:6]

    @property
    def lengths(self) -> tuple[Any, Any, Any, Any]:
        return self[6:10]

    @property
    def max_seqlens(self) -> tuple[Any, Any]:
        return self[10:12]
