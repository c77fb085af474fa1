"""Drop-ins for the functions of FlashAttention-3, whose arguments come in another order than 2's.

`pack_gqa`, `sm_margin` and `scheduler_metadata` tune its kernels, and are not used.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from te_attn.integrations import flash_attn
from te_attn.integrations._flash_attn_calls import check_caches, indices

__all__ = ["flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache"]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    *,
    learnable_sink: Tensor | None = None,
    out: Tensor | None = None,
) -> Any:
    """q, k and v are [batch, seq, heads, d]. `return_attn_probs` gives `(out, lse)`."""
    _refuse_unsupported(qv, attention_chunk)
    result = flash_attn.flash_attn_func(
        q,
        k,
        v,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        softcap=softcap,
        deterministic=deterministic,
        return_attn_probs=return_attn_probs,
        learnable_sink=learnable_sink,
        out=out,
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
        num_splits=num_splits,
    )
    return _out_and_lse(result) if return_attn_probs else result


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    *,
    learnable_sink: Tensor | None = None,
    out: Tensor | None = None,
) -> Any:
    """q, k and v are [tokens, heads, d]. `seqused_*` count the real rows of each sequence."""
    _refuse_unsupported(qv, attention_chunk)
    result = flash_attn.flash_attn_varlen_func(
        q,
        k,
        v,
        cu_seqlens_q,
        cu_seqlens_k,
        max_seqlen_q,
        max_seqlen_k,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        softcap=softcap,
        deterministic=deterministic,
        return_attn_probs=return_attn_probs,
        seqused_q=seqused_q,
        seqused_k=seqused_k,
        learnable_sink=learnable_sink,
        out=out,
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
        num_splits=num_splits,
    )
    return _out_and_lse(result) if return_attn_probs else result


@torch.no_grad()
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
    *,
    learnable_sink: Tensor | None = None,
    out: Tensor | None = None,
) -> Any:
    """Writes `k` and `v` into the caches at `cache_seqlens`, then attends. It has no backward.

    With `cu_seqlens_q`, q is [tokens, heads, d], and the caches must already hold the new tokens.
    """
    _refuse_unsupported(qv, attention_chunk)
    _refuse("rotary positions apart from cache_seqlens", rotary_seqlens=rotary_seqlens)
    if k is not None:
        _refuse("packed keys to append", cu_seqlens_k_new=cu_seqlens_k_new)
    shared: dict[str, Any] = {
        "softmax_scale": softmax_scale,
        "causal": causal,
        "window_size": window_size,
        "softcap": softcap,
        "learnable_sink": learnable_sink,
        "out": out,
        "num_splits": num_splits,
    }
    descales = {"q_descale": q_descale, "k_descale": k_descale, "v_descale": v_descale}
    shared.update({name: descale for name, descale in descales.items() if descale is not None})
    appending: dict[str, Any] = {"k": k, "v": v, "rotary_cos": rotary_cos, "rotary_sin": rotary_sin}
    if cu_seqlens_q is None:
        result = flash_attn.flash_attn_with_kvcache(
            q,
            k_cache,
            v_cache,
            **appending,
            cache_seqlens=cache_seqlens,
            cache_batch_idx=cache_batch_idx,
            cache_leftpad=cache_leftpad,
            block_table=page_table,
            rotary_interleaved=rotary_interleaved,
            return_softmax_lse=return_softmax_lse,
            **shared,
        )
    else:
        _refuse("this beside cu_seqlens_q", **appending, cache_leftpad=cache_leftpad)
        check_caches(k_cache, v_cache, q)
        table = _pages(page_table, cache_batch_idx, len(cu_seqlens_q) - 1, k_cache)
        capacity = table.size(1) * k_cache.size(1)
        if not isinstance(cache_seqlens, Tensor):
            length = capacity if cache_seqlens is None else cache_seqlens
            cache_seqlens = table.new_full((len(table),), length)
        shared.update(cu_seqlens_k=None, max_seqlen_q=max_seqlen_q, max_seqlen_k=capacity)
        result = flash_attn.flash_attn_varlen_func(
            q,
            k_cache,
            v_cache,
            cu_seqlens_q,
            block_table=table,
            seqused_k=cache_seqlens,
            return_attn_probs=return_softmax_lse,
            **shared,
        )
    # FlashAttention-3 also returns two buffers of its kernel's.
    return (*_out_and_lse(result), None, None) if return_softmax_lse else result


def _pages(table: Tensor | None, rows: Tensor | None, batch: int, cache: Tensor) -> Tensor:
    """A cache with no table has one page for each sequence."""
    if table is not None and rows is not None:
        raise ValueError("cache_batch_idx and page_table are both given; expected one at most")
    if table is not None:
        return indices("page_table", table, (batch, -1), cache.device)
    if rows is not None:
        return indices("cache_batch_idx", rows, (batch,), cache.device)[:, None]
    if len(cache) < batch:
        raise ValueError(f"k_cache has {len(cache)} rows; expected the batch, {batch}, or more")
    return torch.arange(batch, dtype=torch.int32, device=cache.device)[:, None]


def _refuse_unsupported(qv: Any, chunk: int) -> None:
    _refuse("a second query, for the values", qv=qv)
    _refuse("chunks: make each a sequence of its own", attention_chunk=chunk or None)


def _refuse(feature: str, **arguments: Any) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise NotImplementedError(f"{name} is given, and te_attn does not take {feature}")


def _out_and_lse(result: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """A row with no key has an lse of +inf in flash-attn 2, and of -inf in 3."""
    out, lse = result[:2]
    return out, lse.masked_fill(lse == math.inf, -math.inf)
