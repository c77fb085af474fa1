"""Drop-ins for the functions of flash-attn 2.

Causal masks, windows and ALiBi align the last query with the last key, and heads stay separate in
the output. `return_attn_probs` gives `(out, lse, None)`: the probabilities are never stored.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from te_attn import attention
from te_attn.integrations._flash_attn_cache import flash_attn_with_kvcache
from te_attn.integrations._flash_attn_calls import (
    CacheCall,
    as_flash_attn_lse,
    check_caches,
    check_out,
    indices,
    kernel_keywords,
    running_total,
    score_keywords,
    used_rows,
)
from te_attn.integrations._flash_attn_padding import pad_input, unpad_input
from te_attn.integrations._scalars import number

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "pad_input",
    "unpad_input",
]

_DENSE = {"qkv_format": "bshd"}


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    learnable_sink: Tensor | None = None,
    out: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    num_splits: int = 0,
) -> Any:
    """q, k and v are [batch, seq, heads, d]."""
    tensors = {"query_layer": q, "key_layer": k, "value_layer": v}
    keywords = {**_DENSE, "softmax_offset": learnable_sink}
    keywords.update(kernel_keywords(q, k, (q_descale, k_descale, v_descale), num_splits))
    scores = (softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _attend(tensors, keywords, scores, dropout_p, deterministic, return_attn_probs, out)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """qkv is [batch, seq, 3, heads, d]."""
    tensors = {"qkv_layer": qkv}
    scores = (softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _attend(tensors, _DENSE, scores, dropout_p, deterministic, return_attn_probs)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """q is [batch, seq, heads, d], and kv [batch, seq, 2, heads, d]."""
    tensors = {"query_layer": q, "kv_layer": kv}
    scores = (softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _attend(tensors, _DENSE, scores, dropout_p, deterministic, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    learnable_sink: Tensor | None = None,
    out: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    num_splits: int = 0,
) -> Any:
    """q, k and v are [tokens, heads, d]. With a table, k and v are [pages, page size, heads, d]."""
    tensors = {"query_layer": q, "key_layer": k, "value_layer": v, "block_table": block_table}
    keywords = _packed(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    keywords["softmax_offset"] = learnable_sink
    keywords.update(kernel_keywords(q, k, (q_descale, k_descale, v_descale), num_splits))
    if seqused_q is not None:
        keywords.update(used_rows("q", cu_seqlens_q, seqused_q))
    if block_table is None:
        if seqused_k is not None or leftpad_k is not None:
            keywords.update(used_rows("kv", cu_seqlens_k, seqused_k, leftpad_k))
    elif leftpad_k is not None:
        raise ValueError("leftpad_k and block_table are both given; expected one at most")
    elif seqused_k is not None:
        lengths = indices("seqused_k", seqused_k, (len(cu_seqlens_q) - 1,), q.device)
        keywords["cu_seqlens_kv"] = running_total(lengths.clamp(min=0))
    scores = (softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _attend(tensors, keywords, scores, dropout_p, deterministic, return_attn_probs, out)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """qkv is [tokens, 3, heads, d]."""
    tensors = {"qkv_layer": qkv}
    keywords = _packed(cu_seqlens, cu_seqlens, max_seqlen, max_seqlen)
    scores = (softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _attend(tensors, keywords, scores, dropout_p, deterministic, return_attn_probs)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """q is [tokens, heads, d], and kv [tokens, 2, heads, d]."""
    tensors = {"query_layer": q, "kv_layer": kv}
    keywords = _packed(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    scores = (softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _attend(tensors, keywords, scores, dropout_p, deterministic, return_attn_probs)


def _packed(cu_q: Tensor, cu_kv: Tensor, longest_q: int, longest_kv: int) -> dict[str, Any]:
    return {
        "qkv_format": "thd",
        "cu_seqlens_q": cu_q,
        "cu_seqlens_kv": cu_kv,
        "max_seqlen_q": longest_q,
        "max_seqlen_kv": longest_kv,
    }


def _attend(
    tensors: dict[str, Any],
    keywords: dict[str, Any],
    scores: tuple[Any, ...],
    dropout: float,
    deterministic: bool,
    return_lse: bool,
    out: Tensor | None = None,
) -> Any:
    if out is not None:
        check_out(out, tensors["query_layer"], tensors["value_layer"])
    masking = "padding" if keywords["qkv_format"] == "thd" else "no_mask"
    keywords = {**keywords, **score_keywords(masking, *scores)}
    keywords.update(attention_dropout=number("dropout_p", dropout), return_lse=return_lse)
    if (block_table := tensors.pop("block_table", None)) is not None:
        q, k, v = tensors.values()
        check_caches(k, v, q)
        table = indices(
            "block_table", block_table, (len(keywords["cu_seqlens_q"]) - 1, -1), q.device
        )
        result = CacheCall.checked(q, k, v, table, **keywords).run()
    else:
        result = attention(**tensors, deterministic=deterministic, **keywords)
    heads = next(iter(tensors.values())).size(-2)
    context = result[0] if return_lse else result
    context = context.unflatten(-1, (heads, context.size(-1) // heads))
    out = context if out is None else out.copy_(context)
    return (out, as_flash_attn_lse(result[1]), None) if return_lse else out
