"""Puts a batch into the order that context parallelism expects, and results back together.

With n ranks, each sequence is cut into 2n equal chunks, and rank r holds chunks r and 2n - 1 - r.
`cp_group` is what `DotProductAttention` takes: a process group, a pair of them, or None.
`cu_seqlens_padded` marks packed sequences; without it the axis `dim` is one sequence.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from te_attn._torch.arguments import rows, scalars
from te_attn._torch.parallel import lengths, order
from te_attn._torch.parallel.group import read_groups

__all__ = ["gather", "indices", "pad", "shard"]


def indices(
    tokens: int, cp_size: int, cp_rank: int, *, cu_seqlens_padded: Tensor | None = None
) -> Tensor:
    """Which of `tokens` tokens a rank holds, in its order. It needs no process group."""
    cp_size = scalars.integer("cp_size", cp_size, 1)
    if scalars.integer("cp_rank", cp_rank, 0) >= cp_size:
        raise ValueError(f"cp_rank is {cp_rank}; expected less than cp_size, {cp_size}")
    device = getattr(cu_seqlens_padded, "device", torch.device("cpu"))
    tokens = scalars.integer("tokens", tokens, 0)
    return _by_rank(tokens, cp_size, cu_seqlens_padded, device)[cp_rank]


def shard(
    tensor: Tensor, cp_group: Any, *, dim: int, cu_seqlens_padded: Tensor | None = None
) -> Tensor:
    """This rank's part of a whole tensor. Nothing is sent."""
    rank, ranks = _place(cp_group)
    tokens = scalars.tensor("tensor", tensor).size(dim)
    return tensor.index_select(dim, _by_rank(tokens, ranks, cu_seqlens_padded, tensor.device)[rank])


def gather(
    tensor: Tensor, cp_group: Any, *, dim: int, cu_seqlens_padded: Tensor | None = None
) -> Tensor:
    """The whole tensor, on every rank. Its gradient is summed over the ranks."""
    _, ranks = _place(cp_group)
    tokens = scalars.tensor("tensor", tensor).size(dim) * ranks
    places = _by_rank(tokens, ranks, cu_seqlens_padded, tensor.device)
    joined = tensor.movedim(dim, 0)
    for group in read_groups(cp_group):
        joined = group.trade(joined.expand(group.size, *joined.shape)).flatten(0, 1)
    return joined.movedim(0, dim).index_select(dim, order.inverse(places))


def pad(
    tensor: Tensor, cu_seqlens: Tensor, cp_group: Any, *, value: float = 0
) -> tuple[Tensor, Tensor]:
    """Sequences packed along the first axis, each padded to divide; and `cu_seqlens_padded`."""
    device, chunks = scalars.tensor("tensor", tensor).device, 2 * _place(cp_group)[1]
    cu_seqlens, real = _read("cu_seqlens", cu_seqlens, len(tensor), device)
    gaps = torch.tensor([0, *(-length % chunks for length in real)], device=device).cumsum(0)
    places = torch.arange(len(tensor), device=device)
    places += gaps[:-1].repeat_interleave(cu_seqlens.diff())
    padded = tensor.new_full((len(tensor) + int(gaps[-1]), *tensor.shape[1:]), value)
    return padded.index_copy(0, places, tensor), cu_seqlens + gaps.int()


def _place(cp_group: Any) -> tuple[int, int]:
    """This rank among all, of which an a2a group is a run of consecutive ones."""
    rank, ranks = 0, 1
    for group in read_groups(cp_group):
        rank, ranks = rank + group.rank * ranks, ranks * group.size
    return rank, ranks


def _by_rank(tokens: int, ranks: int, starts: Tensor | None, device: torch.device) -> Tensor:
    name, stored = "the input", [tokens]
    if starts is not None:
        name = "cu_seqlens_padded"
        starts, stored = _read(name, starts, tokens, device)
    if ranks == 1:
        return torch.arange(tokens, device=device)[None]
    lengths.check_divides(name, stored, ranks)
    return order.by_rank(tokens, ranks, starts, device)


def _read(name: str, value: object, tokens: int, device: torch.device) -> tuple[Tensor, list[int]]:
    cumulative = rows.cumulative(name, value, None).to(device)
    each = lengths.read_lengths(name, cumulative)
    if sum(each) != tokens:
        raise ValueError(f"{name} ends at {sum(each)}; expected the number of tokens, {tokens}")
    return cumulative, each
