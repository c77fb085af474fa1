"""flash-attn's decoding function: append to a cache, then attend to it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from te_attn._torch.arguments.qkv import E4M3
from te_attn._torch.arguments.scalars import tensor
from te_attn._torch.inference.append import Pages, Rotary, Tokens, append, is_readable
from te_attn.integrations._band import FULL
from te_attn.integrations._flash_attn_calls import (
    CacheCall,
    as_flash_attn_lse,
    check_caches,
    check_out,
    indices,
    kernel_keywords,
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
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
) -> Any:
    """Writes `k` and `v` into the caches at `cache_seqlens`, then attends. It has no backward.

    q, k and v are [batch, new tokens, heads, d]. The caches are [rows, capacity, heads, d], or
    [pages, page size, heads, d] with a `block_table`. An e4m3 cache takes e4m3 `k` and `v` as they
    are, and quantises any others with its descales.
    """
    if tensor("q", q).dim() != 4:
        raise ValueError(f"q has shape {list(q.shape)}; expected [batch, seq, heads, head size]")
    cache = _Cache(k_cache, v_cache, q, cache_batch_idx, block_table)
    check_out(out, q, v_cache)
    new_tokens = 0 if k is None and v is None else cache.check_new(k, v, q, cache_seqlens)
    starts = cache.starts(cache_seqlens, new_tokens)
    keywords = score_keywords("padding", softmax_scale, causal, window_size, softcap, alibi_slopes)

    rotary = None
    if rotary_cos is not None or rotary_sin is not None:
        if k is None:
            raise ValueError("rotary_cos or rotary_sin is given; expected k and v as well")
        if E4M3 in (q.dtype, k.dtype):
            raise TypeError("rotary_cos is given; expected q and k in 16 bits, to be rotated")
        # With no mask, flash-attn puts every query at the first new position.
        advances = visible_band(causal, window_size) != FULL
        rotary = Rotary(q, *_angles(rotary_cos, rotary_sin, q), bool(rotary_interleaved), advances)

    totals = None
    if cache_leftpad is not None:
        keywords["attention_mask"] = cache.padding(cache_leftpad, starts + new_tokens)
    elif k is None:
        keywords["cu_seqlens_kv"] = running_total(starts.clamp(0, cache.capacity))
    else:
        keywords["cu_seqlens_kv"] = totals = starts.new_empty(cache.batch + 1)  # `append` fills it
    keywords.update(qkv_format="bshd", return_lse=return_softmax_lse, softmax_offset=learnable_sink)
    keywords.update(kernel_keywords(q, k_cache, (q_descale, k_descale, v_descale), num_splits))
    call = CacheCall.checked(q, cache.k, cache.v, cache.table, **keywords)
    if k is not None and v is not None:  # only now that the call is accepted
        descales = call.operands.k_descale, call.operands.v_descale
        by_head = [None if x is None else torch.atleast_2d(x) for x in descales]
        pages = Pages(cache.k, cache.v, cache.table, *by_head)
        rotated = append(pages, Tokens(k, v, starts), rotary, totals)
        if rotated is not None:
            call = call._replace(operands=call.operands._replace(q=rotated))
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

    def check_new(self, k: Any, v: Any, q: Tensor, cache_seqlens: object) -> int:
        """How many tokens are appended."""
        if cache_seqlens is None:
            raise ValueError("cache_seqlens is None; expected the positions at which to write k, v")
        for name, new, cache in (("k", k, self.k), ("v", v, self.v)):
            dtype = tensor(name, new, cache.device).dtype
            if dtype not in (cache.dtype, q.dtype) or dtype != k.dtype:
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
            known = starts.tolist() if is_readable(starts) else []
        for start in known:
            if not 0 <= start <= self.capacity - new_tokens:
                raise ValueError(
                    f"cache_seqlens holds {start}; expected 0 to {self.capacity - new_tokens}, "
                    f"as the cache holds {self.capacity} tokens and {new_tokens} are new"
                )
        return starts

    def padding(self, leftpad: Tensor, ends: Tensor) -> Tensor:
        begins = indices("cache_leftpad", leftpad, (self.batch,), ends.device)
        positions = torch.arange(self.capacity, device=ends.device)
        return (positions < begins[:, None]) | (positions >= ends[:, None])


def _angles(cos: Any, sin: Any, q: Tensor) -> tuple[Tensor, Tensor]:
    cos, sin = tensor("rotary_cos", cos, q.device), tensor("rotary_sin", sin, q.device)
    if cos.dim() != 2 or cos.shape != sin.shape or 2 * cos.size(1) > q.size(-1) or not len(cos):
        raise ValueError(
            f"rotary_cos and rotary_sin have shapes {list(cos.shape)} and {list(sin.shape)}; "
            f"expected [positions, at most {q.size(-1) // 2}] for both"
        )
    return cos, sin
