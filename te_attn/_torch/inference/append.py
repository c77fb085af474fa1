"""Writes a step's new keys and values into a cache. On a GPU that is one small kernel."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from te_attn._core.extension import part
from te_attn._torch import internals
from te_attn._torch.arguments.qkv import E4M3
from te_attn._torch.devices import current_stream, describe
from te_attn._torch.op.cache import are_plain

_LARGEST_E4M3 = 448


class Pages(NamedTuple):
    """One layer's cache."""

    k: Tensor  # [pages, page size, heads, d]
    v: Tensor
    table: Tensor | None = None  # int32 [batch, columns]; None gives sequence i page i
    k_descale: Tensor | None = None  # of an e4m3 cache: float32 [1 or batch, 1 or heads]
    v_descale: Tensor | None = None


class Tokens(NamedTuple):
    """A step's new keys and values."""

    k: Tensor  # [batch, rows, heads, d], or [1, tokens, heads, d] if packed
    v: Tensor
    starts: Tensor  # int32 [batch]: each sequence's first new position
    cu_seqlens: Tensor | None = None  # int32 [batch + 1], unless all rows are real
    is_packed: bool = False


class Rotary(NamedTuple):
    """A rotary embedding of the first channels, two for each column of `cos`."""

    q: Tensor  # [batch, rows, heads, d], to be rotated too
    cos: Tensor  # [positions, pairs]
    sin: Tensor
    interleaved: bool
    q_advances: bool  # or else every query is at the first new position


def append(
    pages: Pages, new: Tokens, rotary: Rotary | None = None, totals: Tensor | None = None
) -> Tensor | None:
    """Returns the rotated queries. A token whose place is outside the cache is left out.

    `totals`, int32 [batch + 1], gets the running total of the lengths after the step. It and
    `rotary` need every row to be real.
    """
    if _kernel_serves(pages, new, rotary):
        return _append_by_kernel(pages, new, rotary, totals)
    if totals is not None:
        ends = (new.starts + new.k.size(1)).clamp(0, capacity_of(pages))
        totals.copy_(torch.nn.functional.pad(ends.cumsum(0), (1, 0)))
    sequences, positions, is_real = _locate(new)
    q = None
    if rotary is not None:
        steps = torch.arange(rotary.q.size(1) if rotary.q_advances else 1, device=new.k.device)
        q = _rotate(rotary.q, new.starts[:, None] + steps, rotary, capacity_of(pages))
        new = new._replace(k=_rotate(new.k, positions, rotary, capacity_of(pages)))
    if positions.numel():
        _write(pages, new, sequences, positions, is_real)
    return q


def capacity_of(pages: Pages) -> int:
    """The most tokens in one sequence."""
    return pages.k.size(1) * (1 if pages.table is None else pages.table.size(1))


def as_stored(values: Tensor, dtype: torch.dtype, descale: Tensor | None) -> Tensor:
    """Keys or values as a cache holds them. e4m3 saturates."""
    if values.dtype == dtype:
        return values
    scaled = values.float()
    if descale is not None:  # it has a batch axis only beside bshd
        scaled = scaled / (descale[0, :, None] if len(descale) == 1 else descale[:, None, :, None])
    return scaled.clamp(-_LARGEST_E4M3, _LARGEST_E4M3).to(dtype)


def is_readable(values: Tensor) -> bool:
    """Without waiting for a GPU, or breaking a graph."""
    return values.is_cpu and not torch.compiler.is_compiling()


def _kernel_serves(pages: Pages, new: Tokens, rotary: Rotary | None) -> bool:
    k = new.k
    if not k.is_cuda or k.element_size() != 2 or torch.compiler.is_compiling():
        return False
    tensors: tuple[Tensor, ...] = pages.k, pages.v, k, new.v
    if rotary is not None:
        tensors += rotary.q, rotary.cos, rotary.sin
        if not rotary.cos.dtype == rotary.sin.dtype in (k.dtype, torch.float32):
            return False
    is_built = "flash_sm80" in describe(k.device).built
    return is_built and not internals.count_dispatch_modes() and are_plain(tensors)


def _append_by_kernel(
    pages: Pages, new: Tokens, rotary: Rotary | None, totals: Tensor | None
) -> Tensor | None:
    gpu = new.k.get_device()
    if gpu != internals.current_gpu():
        with torch.cuda.device(gpu):
            return _append_by_kernel(pages, new, rotary, totals)
    rotated = None
    rotation: tuple[Any, ...] | None = None
    if rotary is not None:
        rotated = torch.empty_like(rotary.q, memory_format=torch.contiguous_format)
        rotation = *rotary, rotary.cos.dtype == torch.float32, rotated
    is_hopper = "flash_sm90" in describe(new.k.device).built
    dtypes = new.k.dtype == torch.float16, pages.k.dtype == E4M3
    queue = gpu, is_hopper, current_stream(new.k)
    part("flash_cache").append(pages, new, rotation, totals, *dtypes, *queue)
    return rotated


def _locate(new: Tokens) -> tuple[Tensor, Tensor, Tensor | bool]:
    """Each row's sequence and position, and whether it is real."""
    entries, rows = new.k.shape[:2]
    steps = torch.arange(rows, device=new.k.device)[None]
    if new.cu_seqlens is not None and new.is_packed:
        sequences = torch.bucketize(steps, new.cu_seqlens[1:-1].long(), right=True)
        positions = new.starts[sequences] + steps - new.cu_seqlens[sequences]
        return sequences, positions, steps < new.cu_seqlens[-1]
    sequences = torch.arange(entries, device=steps.device)[:, None].expand(entries, rows)
    is_real = new.cu_seqlens is None or steps < new.cu_seqlens.diff()[:entries, None]
    return sequences, new.starts[:entries, None] + steps, is_real


def _write(
    pages: Pages, new: Tokens, sequences: Tensor, positions: Tensor, is_real: Tensor | bool
) -> None:
    page_count, page_size = pages.k.shape[:2]
    inside = positions.clamp(0, capacity_of(pages) - 1)
    wanted = sequences if pages.table is None else pages.table[sequences, inside // page_size]
    in_pool = wanted.clamp(0, page_count - 1)
    if is_readable(wanted) and (strays := wanted[(in_pool != wanted) & is_real]).numel():
        raise ValueError(
            f"block_table or cache_batch_idx holds {int(strays[0])} where a new token goes; "
            f"expected 0 to {page_count - 1}"
        )
    fits = ((inside == positions) & (in_pool == wanted) & is_real).flatten()
    # Shapes cannot depend on values. So a token that does not fit repeats the write of one that
    # does; and if none does, they all write back what the first one's place holds.
    any_fits, first = fits.max(0)
    source = torch.arange(len(fits), device=fits.device).where(fits, first)
    place = in_pool.flatten()[source], (inside % page_size).flatten()[source]
    for cache, values, descale in (
        (pages.k, new.k, pages.k_descale),
        (pages.v, new.v, pages.v_descale),
    ):
        rows = as_stored(values.detach(), cache.dtype, descale).flatten(0, 1)
        if cache.dtype == E4M3:  # few operations take it
            cache, rows = cache.view(torch.uint8), rows.view(torch.uint8)
        cache[place] = rows[source].where(any_fits, cache[place])


def _rotate(x: Tensor, positions: Tensor, rotary: Rotary, capacity: int) -> Tensor:
    angles, pairs = rotary.cos.shape
    first = slice(0, 2 * pairs, 2) if rotary.interleaved else slice(0, pairs)
    second = slice(1, 2 * pairs, 2) if rotary.interleaved else slice(pairs, 2 * pairs)
    if is_readable(positions) and (positions >= angles).any():
        raise ValueError(f"rotary_cos has {angles} rows; expected {int(positions.max()) + 1}")
    rows = positions.clamp(0, angles - 1)
    cos, sin = rotary.cos[rows, None].float(), rotary.sin[rows, None].float()
    if angles < capacity:  # a token that is kept must not take another position's angles
        cos = cos.masked_fill(
            ((rows < positions) & (positions < capacity))[..., None, None], math.nan
        )
    rotated = x.clone()
    rotated[..., first] = x[..., first] * cos - x[..., second] * sin
    rotated[..., second] = x[..., first] * sin + x[..., second] * cos
    return rotated
