"""Keeps apart the sequences that are packed into a row, where transformers' mask does not.

transformers looks for them only in `position_ids`, and only when there is no cache. For flash
attention it leaves that to the attention function, as it does a collator's lengths.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers.utils.import_utils import is_tracing

from te_attn._torch.internals import assert_on_device
from te_attn.integrations._band import CAUSAL
from te_attn.integrations._transformers_mask import Packing, Pattern, packing_of

Sizes = tuple[int, int, int]  # batch, queries, keys

_PACKED_BESIDE_A_MASK = (
    "position_ids restart within a row: to compile packed sequences, pass no attention_mask"
)


def given_packing(keywords: dict[str, Any]) -> Packing | None:
    cu_q, cu_kv = keywords.get("cu_seq_lens_q"), keywords.get("cu_seq_lens_k")
    if cu_q is None or cu_kv is None:
        return None
    return Packing(cu_q, cu_kv, keywords.get("max_length_q"), keywords.get("max_length_k"))


def split_by_lengths(pattern: Pattern, packing: Packing, sizes: Sizes) -> Pattern:
    if pattern.padding is None and pattern.hidden is None:
        return replace(pattern, packing=packing)
    batch, seq_q, seq_kv = sizes
    if seq_q != seq_kv:
        # Flash attention, too, lets the padding of a cache override the lengths.
        return pattern if pattern.padding else as_dense(replace(pattern, packing=packing), sizes)
    hidden_keys = pattern.padding[1] if pattern.padding else None
    return _split(pattern, _sequence_ids(packing.cu_seqlens_q, batch, seq_q, hidden_keys))


def split_by_positions(pattern: Pattern, positions: Any, sizes: Sizes) -> Pattern:
    """As for flash attention, a sequence starts wherever an unpadded row has its least position."""
    batch, seq_q, seq_kv = sizes
    if pattern.is_split or seq_q != seq_kv or seq_q <= 1 or not isinstance(positions, Tensor):
        return pattern
    if positions.dim() != 2 or positions.size(1) != seq_q or positions.size(0) not in (1, batch):
        return pattern
    if is_tracing(positions):
        return _traced_split(pattern, positions.expand(batch, -1))
    if pattern.padding is not None:
        return pattern
    # Reading the positions waits for the GPU, so the layers that share a mask share the answer.
    if not pattern.last_split or pattern.last_split[0] is not positions:
        starts = _starts(positions.expand(batch, -1))
        split = _split(pattern, starts.cumsum(1)) if starts[:, 1:].any() else None
        pattern.last_split[:] = positions, split
    return pattern.last_split[1] or pattern


def as_dense(pattern: Pattern, sizes: Sizes) -> Pattern:
    """A packed pattern as a mask, which is indexed by batch row and not by sequence."""
    assert pattern.packing is not None
    batch, seq_q, seq_kv = sizes
    of_queries = _sequence_ids(pattern.packing.cu_seqlens_q, batch, seq_q)
    of_keys = _sequence_ids(pattern.packing.cu_seqlens_kv, batch, seq_kv)
    return _hiding_others(pattern, of_queries, of_keys)


def _starts(positions: Tensor) -> Tensor:
    return positions == positions.amin(1, keepdim=True)


def _traced_split(pattern: Pattern, positions: Tensor) -> Pattern:
    """A graph cannot branch on packing. A padding mask is the caller's word that there is none."""
    starts = _starts(positions)
    if pattern.padding is None:
        return _split(pattern, starts.cumsum(1))
    is_padded = pattern.padding[1].any().to(starts.device)
    assert_on_device(is_padded | ~starts[:, 1:].any(), _PACKED_BESIDE_A_MASK)
    return pattern


def _split(pattern: Pattern, sequence_ids: Tensor) -> Pattern:
    if pattern.chunk_size:
        pattern, sequence_ids = (
            Pattern(CAUSAL, padding=pattern.padding),
            _chunk_ids(pattern, sequence_ids),
        )
    if pattern.padding is None and pattern.hidden is None and not is_tracing(sequence_ids):
        return replace(pattern, packing=packing_of(sequence_ids))
    return _hiding_others(pattern, sequence_ids, sequence_ids)


def _hiding_others(pattern: Pattern, of_queries: Tensor, of_keys: Tensor) -> Pattern:
    hidden = of_queries[:, None, :, None] != of_keys[:, None, None, :]
    if pattern.hidden is not None:
        hidden = hidden.to(pattern.hidden.device) | pattern.hidden
    elif pattern.padding is not None:
        hidden = hidden | pattern.padding[1][:, None, None].to(hidden.device)
    return Pattern(pattern.band, pattern.bottom_right, hidden=hidden)


def _sequence_ids(
    cu_seqlens: Tensor, batch: int, length: int, padding: Tensor | None = None
) -> Tensor:
    """[batch, length]. Lengths that do not add up to the whole batch count its real tokens."""
    tokens = torch.arange(batch * length, device=cu_seqlens.device)
    if padding is not None:
        real_tokens = (~padding).flatten().cumsum(0).to(tokens.device) - 1
        tokens = tokens.where(cu_seqlens[-1] == batch * length, real_tokens)
    return torch.bucketize(tokens, cu_seqlens, right=True).view(batch, length)


def _chunk_ids(pattern: Pattern, sequence_ids: Tensor) -> Tensor:
    """Chunks count real tokens from the start of their sequence, and are sequences themselves."""
    is_real = torch.ones_like(sequence_ids)
    if pattern.padding is not None:
        is_real = (~pattern.padding[1]).to(is_real)
    earlier = is_real.cumsum(1) - is_real
    positions = earlier - earlier.gather(1, torch.searchsorted(sequence_ids, sequence_ids))
    return sequence_ids * sequence_ids.size(1) + positions // pattern.chunk_size
