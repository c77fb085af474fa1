"""Keeps apart the sequences that are packed into a row, and the chunks of each.

transformers looks for sequences only in `position_ids`, and only when there is no cache. For flash
attention it leaves that to the attention function, as it does a collator's lengths.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers.utils.import_utils import is_tracing

from te_attn._torch.internals import assert_on_device
from te_attn.integrations._band import CAUSAL, FULL
from te_attn.integrations._transformers_pattern import Packing, Pattern, Sizes

_PACKED_BESIDE_A_MASK = (
    "position_ids restart within a row: to compile packed sequences, pass no attention_mask"
)


def given_packing(keywords: dict[str, Any]) -> Packing | None:
    cu_q, cu_kv = keywords.get("cu_seq_lens_q"), keywords.get("cu_seq_lens_k")
    if cu_q is None or cu_kv is None:
        return None
    return Packing(cu_q, cu_kv, keywords.get("max_length_q"), keywords.get("max_length_k"))


def separate(
    pattern: Pattern, lengths: Packing | None, positions: Any, sizes: Sizes, keep_rows: bool
) -> Pattern:
    """A pattern that is ready to run. `keep_rows` is for a bias, which is indexed by batch row."""
    if lengths is not None:
        is_plain = pattern.padding is None and pattern.hidden is None and not pattern.chunk_size
        if is_plain and not keep_rows:
            return Pattern(pattern.band, pattern.bottom_right, packing=lengths)
    if sizes[1] != sizes[2]:
        # Flash attention, too, lets the padding of a cache override the lengths.
        if lengths is None or pattern.padding:
            return pattern
        of_queries = _sequences_of_lengths(lengths.cu_seqlens_q, sizes[0], sizes[1])
        of_keys = _sequences_of_lengths(lengths.cu_seqlens_kv, sizes[0], sizes[2])
        return _hiding_others(pattern, of_queries, of_keys)
    if torch.compiler.is_compiling():
        return _separated(pattern, lengths, positions, sizes, keep_rows) or pattern
    # Finding the sequences waits for the GPU, so the layers that share a mask share the answer.
    source = positions if lengths is None else lengths.cu_seqlens_q
    last = pattern.last_separated
    if not last or last[0] is not source or last[1] != (sizes, keep_rows):
        answer = _separated(pattern, lengths, positions, sizes, keep_rows)
        last[:] = source, (sizes, keep_rows), answer
    return last[2] or pattern


def _separated(
    pattern: Pattern, lengths: Packing | None, positions: Any, sizes: Sizes, keep_rows: bool
) -> Pattern | None:
    """None if there is nothing to keep apart."""
    batch, length, _ = sizes
    padding = pattern.padding[1] if pattern.padding else None
    sequence_ids = pattern.sequence_ids
    if lengths is not None:
        sequence_ids = _sequences_of_lengths(lengths.cu_seqlens_q, batch, length, padding)
    elif sequence_ids is None:
        sequence_ids = sequences_of_positions(pattern, positions, sizes)
    # A graph's shapes cannot follow values, so it has room for the most sequences there can be.
    most_in_a_row, longest = length, None
    if size := pattern.chunk_size:
        if sequence_ids is None:
            most_in_a_row, longest = (length + size - 1) // size, size
            sequence_ids = torch.zeros(batch, length, dtype=torch.int64, device=pattern.device)
        sequence_ids = _chunk_ids(sequence_ids, padding, size)
    if sequence_ids is None:
        return None
    sequence_ids = sequence_ids.expand(batch, -1)
    # Taking the padding out would change the distances in a window.
    needs_padding = padding is not None and pattern.band not in (FULL, CAUSAL)
    if keep_rows or needs_padding or pattern.hidden is not None:
        return _hiding_others(pattern, sequence_ids, sequence_ids)
    packing, order = _packing(sequence_ids, padding, batch * most_in_a_row, longest)
    return Pattern(pattern.band, packing=packing, order=order)


def sequences_of_positions(pattern: Pattern, positions: Any, sizes: Sizes) -> Tensor | None:
    """As for flash attention, a sequence starts wherever an unpadded row has its least position."""
    batch, length, _ = sizes
    if pattern.ignores_positions or length <= 1 or not isinstance(positions, Tensor):
        return None
    if positions.dim() != 2 or positions.size(1) != length or positions.size(0) not in (1, batch):
        return None
    starts = (positions == positions.amin(1, keepdim=True)).expand(batch, -1)
    if pattern.padding is None:
        return starts.cumsum(1) if is_tracing(positions) or starts[:, 1:].any() else None
    # A graph cannot branch on packing. A padding mask is the caller's word that there is none.
    if is_tracing(positions):
        is_padded = pattern.padding[1].any().to(starts.device)
        assert_on_device(is_padded | ~starts[:, 1:].any(), _PACKED_BESIDE_A_MASK)
    return None


def _sequences_of_lengths(
    cu_seqlens: Tensor, batch: int, length: int, padding: Tensor | None = None
) -> Tensor:
    """[batch, length]. Lengths that do not add up to the whole batch count its real tokens."""
    tokens = torch.arange(batch * length, device=cu_seqlens.device)
    if padding is not None:
        real_tokens = (~padding).flatten().cumsum(0).to(tokens.device) - 1
        tokens = tokens.where(cu_seqlens[-1] == batch * length, real_tokens)
    return torch.bucketize(tokens, cu_seqlens, right=True).view(batch, length)


def _chunk_ids(sequence_ids: Tensor, padding: Tensor | None, size: int) -> Tensor:
    """Chunks count from the first real token of their sequence, and are sequences themselves."""
    sequence_ids = sequence_ids.long().contiguous()
    length = sequence_ids.size(1)
    first = torch.searchsorted(sequence_ids, sequence_ids)
    if padding is not None:
        is_real = (~padding).to(first)
        real_so_far = is_real.cumsum(1)
        first = torch.searchsorted(real_so_far, (real_so_far - is_real).gather(1, first) + 1)
    positions = (torch.arange(length, device=first.device) - first).clamp(min=0)
    return sequence_ids * length + positions // size


def _packing(
    sequence_ids: Tensor, padding: Tensor | None, most: int, longest: int | None
) -> tuple[Packing, Tensor | None]:
    """And the order of tokens that puts padding after every sequence. A graph uses the bounds."""
    is_start = torch.diff(sequence_ids, prepend=sequence_ids[:, :1] - 1) != 0
    numbers, order = is_start.flatten().cumsum(0) - 1, None
    is_readable = not is_tracing(sequence_ids)
    count = int(numbers[-1]) + 1 if is_readable else most
    if padding is not None:
        is_padding = padding.flatten().to(numbers.device)
        numbers, order = numbers.masked_fill(is_padding, count).sort(stable=True)
    bounds = torch.searchsorted(numbers, torch.arange(count + 1, device=numbers.device)).int()
    longest = int(bounds.diff().max()) if is_readable else longest
    return Packing(bounds, bounds, longest, longest), order


def _hiding_others(pattern: Pattern, of_queries: Tensor, of_keys: Tensor) -> Pattern:
    hidden = of_queries[:, None, :, None] != of_keys[:, None, None, :]
    if pattern.hidden is not None:
        hidden = hidden.to(pattern.hidden.device) | pattern.hidden
    elif pattern.padding is not None:
        hidden = hidden | pattern.padding[1][:, None, None].to(hidden.device)
    return Pattern(pattern.band, pattern.bottom_right, hidden=hidden)
