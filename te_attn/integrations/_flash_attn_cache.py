"""flash-attn's decoding function: append to a cache, then attend to it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from te_attn._torch.arguments.scalars import tensor
from te_attn.integrations._band import FULL
from te_attn.integrations._flash_attn_calls import (
    CacheCall,
    as_flash_attn_lse,
    check_caches,
    check_out,
    indices,
    running_total,
    score_keywords,
    visible_band,
)


@torch.no_grad()
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    learnable_sink: Tensor | None = None,
    out: Tensor | None = None,
) -> Any:
    """Writes `k` and `v` into the caches at `cache_seqlens`, then attends. It has no backward.

    q, k and v are [batch, new tokens, heads, d]. The caches are [rows, capacity, heads, d], or
    [pages, page size, heads, d] with a `block_table`. `num_splits` is a hint that is not needed.
    """
    if tensor("q", q).dim() != 4:
        raise ValueError(f"q has shape {list(q.shape)}; expected [batch, seq, heads, head size]")
    cache = _Cache(k_cache, v_cache, q, cache_batch_idx, block_table)
    check_out(out, q, v_cache)
    new_tokens = 0 if k is None and v is None else cache.check_new(k, v, cache_seqlens)
    starts = cache.starts(cache_seqlens, new_tokens)
    keywords = score_keywords("padding", softmax_scale, causal, window_size, softcap, alibi_slopes)

    if rotary_cos is not None or rotary_sin is not None:
        if k is None:
            raise ValueError("rotary_cos or rotary_sin is given; expected k and v as well")
        rotate = partial(_rotate, cos=rotary_cos, sin=rotary_sin, interleaved=rotary_interleaved)
        # With no mask, flash-attn puts every query at the first new position.
        advances = visible_band(causal, window_size) != FULL
        q = rotate(q, _positions(starts, q.size(1) if advances else 1), cache.capacity)
        k = rotate(k, _positions(starts, new_tokens), cache.capacity)

    keywords.update(qkv_format="bshd", return_lse=return_softmax_lse, softmax_offset=learnable_sink)
    keywords.update(cache.real_rows(cache_leftpad, (starts + new_tokens).clamp(0, cache.capacity)))
    call = CacheCall.checked(q, cache.k, cache.v, cache.table, **keywords)
    if k is not None and v is not None and k.numel():  # only now that the call is accepted
        cache.write(k, v, _positions(starts, new_tokens))
    result = call.run()
    context = (result[0] if return_softmax_lse else result).unflatten(-1, (q.size(2), -1))
    out = context if out is None else out.copy_(context)
    return (out, as_flash_attn_lse(result[1])) if return_softmax_lse else out


class _Cache:
    """Rows picked by `cache_batch_idx` are pages too: one to a sequence."""

    def __init__(
        self, k: Tensor, v: Tensor, q: Tensor, rows: Tensor | None, table: Tensor | None
    ) -> None:
        check_caches(k, v, q)
        self.batch = q.size(0)
        if rows is not None and table is not None:
            raise ValueError("cache_batch_idx and block_table are both given; expected one at most")
        if table is not None:
            table = indices("block_table", table, (self.batch, -1), q.device)
        elif rows is not None:
            table = indices("cache_batch_idx", rows, (self.batch,), q.device)[:, None]
        elif len(k) < self.batch:
            raise ValueError(
                f"k_cache has {len(k)} rows; expected q's batch, {self.batch}, or more"
            )
        else:
            k, v = k[: self.batch], v[: self.batch]
        if table is not None and table.size(1) == 0:
            raise ValueError("block_table has no columns; expected a page for each sequence")
        self.k, self.v, self.table = k, v, table
        self.capacity = k.size(1) * (1 if table is None else table.size(1))

    def check_new(self, k: Any, v: Any, cache_seqlens: object) -> int:
        """How many tokens are appended."""
        if cache_seqlens is None:
            raise ValueError("cache_seqlens is None; expected the positions at which to write k, v")
        for name, new, cache in (("k", k, self.k), ("v", v, self.v)):
            if tensor(name, new, cache.device).dtype != cache.dtype:
                raise TypeError(f"{name} is {new.dtype}; expected its cache's {cache.dtype}")
            expected = [self.batch, *k.shape[1:2], *cache.shape[2:]]
            if list(new.shape) != expected:
                raise ValueError(f"{name} has shape {list(new.shape)}; expected {expected}")
        return k.size(1)

    def starts(self, given: int | Tensor | None, new_tokens: int) -> Tensor:
        """Each sequence's length before this call. Values on a GPU are not read."""
        given = self.capacity if given is None else given
        if isinstance(given, int):
            known = [given]
            starts = torch.full((self.batch,), given, dtype=torch.int32, device=self.k.device)
        else:
            starts = indices("cache_seqlens", given, (self.batch,), self.k.device)
            known = starts.tolist() if _is_readable(starts) else []
        for start in known:
            if not 0 <= start <= self.capacity - new_tokens:
                raise ValueError(
                    f"cache_seqlens holds {start}; expected 0 to {self.capacity - new_tokens}, "
                    f"as the cache holds {self.capacity} tokens and {new_tokens} are new"
                )
        return starts

    def write(self, k: Tensor, v: Tensor, positions: Tensor) -> None:
        """Leaves out any token whose place is outside the table or the cache."""
        inside = positions.clamp(0, self.capacity - 1)
        page_size = self.k.size(1)
        if self.table is None:
            wanted = torch.arange(self.batch, device=k.device)[:, None].expand_as(inside)
        else:
            wanted = self.table.gather(1, inside // page_size)
        pages = wanted.clamp(0, len(self.k) - 1)
        fits = ((inside == positions) & (pages == wanted)).flatten()
        if _is_readable(fits) and not fits.all():
            raise ValueError(
                f"block_table or cache_batch_idx holds {int(wanted[pages != wanted][0])} where a "
                f"new token goes; expected 0 to {len(self.k) - 1}"
            )
        # Shapes cannot depend on values. So a token that does not fit repeats the write of one
        # that does; and if none does, they all write back what the first one's place holds.
        source = torch.arange(len(fits), device=k.device).where(fits, fits.max(0).indices)
        place = pages.flatten()[source], (inside % page_size).flatten()[source]
        any_fits = fits.any()
        for cache, new in ((self.k, k), (self.v, v)):
            cache[place] = new.flatten(0, 1)[source].where(any_fits, cache[place])

    def real_rows(self, leftpad: Tensor | None, ends: Tensor) -> dict[str, Any]:
        """As keywords of `te_attn.attention`."""
        if leftpad is None:
            return {"cu_seqlens_kv": running_total(ends)}
        begins = indices("cache_leftpad", leftpad, (self.batch,), ends.device)
        positions = torch.arange(self.capacity, device=ends.device)
        return {"attention_mask": (positions < begins[:, None]) | (positions >= ends[:, None])}


def _is_readable(values: Tensor) -> bool:
    """Without waiting for a GPU, or breaking a graph."""
    return values.is_cpu and not torch.compiler.is_compiling()


def _positions(starts: Tensor, count: int) -> Tensor:
    return starts[:, None] + torch.arange(count, device=starts.device)


def _rotate(
    x: Tensor, positions: Tensor, capacity: int, cos: Any, sin: Any, interleaved: bool
) -> Tensor:
    """Applies the rotary embedding to the first channels, two for each column of `cos`."""
    cos, sin = tensor("rotary_cos", cos, x.device), tensor("rotary_sin", sin, x.device)
    if cos.dim() != 2 or cos.shape != sin.shape or 2 * cos.size(1) > x.size(-1):
        raise ValueError(
            f"rotary_cos and rotary_sin have shapes {list(cos.shape)} and {list(sin.shape)}; "
            f"expected [positions, at most {x.size(-1) // 2}] for both"
        )
    pairs = cos.size(1)
    first = slice(0, 2 * pairs, 2) if interleaved else slice(0, pairs)
    second = slice(1, 2 * pairs, 2) if interleaved else slice(pairs, 2 * pairs)
    if _is_readable(positions) and (positions >= len(cos)).any():
        raise ValueError(f"rotary_cos has {len(cos)} rows; expected {int(positions.max()) + 1}")
    angles = len(cos)
    rows = positions.clamp(0, angles - 1)
    cos, sin = cos[rows, None].float(), sin[rows, None].float()
    if angles < capacity:  # a token that is kept must not take another position's angles
        cos = cos.masked_fill(
            ((rows < positions) & (positions < capacity))[..., None, None], math.nan
        )
    rotated = x.clone()
    rotated[..., first] = x[..., first] * cos - x[..., second] * sin
    rotated[..., second] = x[..., first] * sin + x[..., second] * cos
    return rotated
