"""The load-balanced order. With n ranks, rank r holds chunks r and 2n - 1 - r of each sequence.

`starts` are the cumulative stored lengths of packed sequences, and None for a dense tensor.
"""

from __future__ import annotations

import torch
from torch import Tensor

from te_attn._core.operands import Rows


def chunks_of(rank: int, ranks: int) -> tuple[int, int]:
    return rank, 2 * ranks - 1 - rank


def starts_of(rows: Rows) -> Tensor:
    """Those of one side of a thd call."""
    return rows.cu_seqlens if rows.starts is None else rows.starts


def by_chunk(tokens: int, chunks: int, starts: Tensor | None, device: torch.device) -> Tensor:
    """[chunks, tokens / chunks]: line c lists the tokens in chunk c of each sequence in turn."""
    if starts is None or not tokens:
        return torch.arange(tokens, device=device).view(chunks, tokens // chunks)
    starts = starts // chunks
    place = torch.arange(tokens // chunks, device=device)
    following = torch.searchsorted(starts, place, right=True).clamp(1, len(starts) - 1)
    start, end = starts[following - 1], starts[following]
    chunk = torch.arange(chunks, device=device)[:, None]
    return place + start * (chunks - 1) + chunk * (end - start)


def by_rank(tokens: int, ranks: int, starts: Tensor | None, device: torch.device) -> Tensor:
    """[ranks, tokens / ranks]: line r lists the tokens of rank r, as it stores them."""
    early, late = by_chunk(tokens, 2 * ranks, starts, device).chunk(2)
    places = by_chunk(tokens // ranks, 2, None if starts is None else starts // ranks, device)
    return torch.cat([early, late.flip(0)], 1)[:, inverse(places)]


def inverse(order: Tensor) -> Tensor:
    """The permutation that undoes the flattened `order`."""
    places = torch.arange(order.numel(), device=order.device)
    return torch.empty_like(places).scatter_(0, order.flatten(), places)
