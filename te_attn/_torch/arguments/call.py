"""Checks all the arguments of a call, and sorts them into `Operands` and `Options`."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from te_attn._core.operands import CAPTURED, Operands, Rows, row_operands
from te_attn._core.options import Options
from te_attn._torch.arguments import rows, scores
from te_attn._torch.arguments.options import read_options, reads_mask, with_padding
from te_attn._torch.arguments.qkv import Change, Sizes, autocast_changes, read_descales, read_qkv
from te_attn._torch.arguments.scalars import choice, integer, is_known


class Checked(NamedTuple):
    """A valid call. Checks hand on the caller's own tensors, so that the cache can skip them."""

    options: Options
    operands: Operands
    changes: Sequence[Change] = ()  # made at every call
    warnings: Sequence[str] = ()
    sizes: Any = None


def check_call(scalars: Mapping[str, Any], tensors: Mapping[str, Any]) -> Checked:
    return check_arguments(**scalars, **tensors)


def check_arguments(
    *,
    query_layer: Any,
    key_layer: Any,
    value_layer: Any,
    qkv_layer: Any = None,
    kv_layer: Any = None,
    page_table: Tensor | None = None,
    attention_mask: Any = None,
    cu_seqlens_q: Any = None,
    cu_seqlens_kv: Any = None,
    cu_seqlens_q_padded: Any = None,
    cu_seqlens_kv_padded: Any = None,
    core_attention_bias: Any = None,
    alibi_slopes: Any = None,
    softmax_offset: Any = None,
    q_descale: Any = None,
    k_descale: Any = None,
    v_descale: Any = None,
    captured: Sequence[Tensor] = (),
    captured_broadcast: bool = False,
    qkv_interleave_dim: Any = -3,
    max_seqlen_q: Any = None,
    max_seqlen_kv: Any = None,
    attention_type: Any = "self",
    shards: int = 1,
    cached_sequences: int = 0,
    **settings: Any,
) -> Checked:
    """Takes the keywords of `te_attn.attention`, and a few private ones.

    A `score_fn` comes traced, as `score_function` and the tensors that it has `captured`. Those
    of a `score_mod` must broadcast against the scores.
    With a `page_table`, which must be valid, keys and values are [pages, page size, heads, d]. A
    bias or mask spans the keys of `shards` context-parallel ranks. A key-value cache for
    `cached_sequences` will give the lengths later.
    """
    options, warnings = read_options(**settings)
    if attention_mask is not None and not reads_mask(options.mask_type):
        attention_mask = None
        warnings.append(
            f"attention_mask is not read under attn_mask_type {options.mask_type!r}. "
            "To apply it, use 'arbitrary' or one of the padding types"
        )
    is_self = choice("attention_type", attention_type, ("self", "cross")) == "self"
    matrices = query_layer, key_layer, value_layer, qkv_layer, kv_layer
    q, k, v, sizes, options = read_qkv(*matrices, qkv_interleave_dim, page_table, options)
    q_rows = rows.given_rows(cu_seqlens_q, cu_seqlens_q_padded)
    kv_rows = rows.given_rows(cu_seqlens_kv, cu_seqlens_kv_padded)
    if cached_sequences:
        _refuse_beside_a_cache(q_rows, kv_rows, sizes, options)
    mask: scores.PerScore = None
    mask_operands: dict[str, Any] = {}
    if options.mask_type == "arbitrary":
        mask, mask_operands = scores.read_mask(attention_mask, q.device)
    bias = scores.read_bias(core_attention_bias, options.bias_type, q.device)

    if cached_sequences:
        q_rows = kv_rows = Rows()
        sizes = sizes._replace(batch=cached_sequences) if options.q_format == "thd" else sizes
    elif options.q_format == "thd":
        q_rows, kv_rows = rows.thd_rows(q_rows, kv_rows)
        seq_q = _longest("max_seqlen_q", max_seqlen_q, -2, bias, mask)
        seq_kv = _longest("max_seqlen_kv", max_seqlen_kv, -1, bias, mask)
        options = options._replace(max_seqlen_q=seq_q, max_seqlen_kv=seq_kv)
        sizes = sizes._replace(
            batch=q_rows.cu_seqlens.shape[0] - 1,
            seq_q=sizes.seq_q if seq_q is None else seq_q,
            seq_kv=sizes.seq_kv if seq_kv is None else seq_kv,
        )
    elif any(lengths is not None for lengths in (*q_rows, *kv_rows)):
        q_rows, kv_rows = rows.dense_rows(q_rows, kv_rows, sizes, is_self)
        options = options._replace(mask_type=with_padding(options.mask_type))
    elif "padding" in options.mask_type:
        if attention_mask is None:
            raise ValueError(
                f"attention_mask is None; attn_mask_type {options.mask_type!r} expects a padding "
                "mask, or cu_seqlens_q and cu_seqlens_kv"
            )
        q_rows, kv_rows = rows.masked_rows(attention_mask, sizes, is_self, q.device)

    whole = (sizes.batch, sizes.heads, sizes.seq_q, sizes.seq_kv * shards)
    if not cached_sequences:  # or else the cache checks them against its lengths
        scores.check_broadcasts("attention_mask", mask, whole)
        scores.check_broadcasts("core_attention_bias", bias, whole)
        all_scores = (sizes.batch, sizes.heads, sizes.seq_q * shards, sizes.seq_kv * shards)
        for each in captured if captured_broadcast else ():
            scores.check_broadcasts("a tensor of score_mod's", each, all_scores)
    scores.check_captured(captured, q.device)
    operands = Operands(
        q=q,
        k=k,
        v=v,
        bias=bias,
        **mask_operands,
        slopes=scores.read_slopes(alibi_slopes, options.bias_type, sizes, q.device),
        sink=scores.read_sink(softmax_offset, sizes.heads, q.device),
        page_table=page_table,
        **row_operands(q_rows, kv_rows),
        **read_descales(q, k, sizes, q_descale=q_descale, k_descale=k_descale, v_descale=v_descale),
        **{CAPTURED[slot]: each for slot, each in enumerate(captured)},
    )
    return Checked(options, operands, autocast_changes(q=q, k=k, v=v), warnings, sizes)


def _refuse_beside_a_cache(q_rows: Rows, kv_rows: Rows, sizes: Sizes, options: Options) -> None:
    if options.packing:
        raise ValueError("inference_params is set; expected None for qkv_layer and kv_layer")
    if q_rows.starts is not None or kv_rows.starts is not None:
        raise ValueError("inference_params is set; expected None for both cu_seqlens_*_padded")
    if sizes.seq_q != sizes.seq_kv:
        raise ValueError(
            f"query_layer has {sizes.seq_q} rows and key_layer {sizes.seq_kv}; "
            "with inference_params both must hold the same new tokens"
        )


def _longest(name: str, given: Any, axis: int, *per_score: scores.PerScore) -> int | None:
    """The bound on a packed sequence's length, which a bias or a mask gives as well."""
    if isinstance(given, Tensor) and torch.compiler.is_compiling():
        given = None  # reading it would break the graph, and the buffer's length is a bound too
    longest = None if given is None else integer(name, given, 0)
    if longest is not None and is_known(longest > sys.maxsize):  # the op takes 64 bits
        longest = sys.maxsize
    for tensor in per_score:
        if tensor is not None and tensor.dim() >= -axis and tensor.shape[axis] != 1:
            size = tensor.shape[axis]
            return size if longest is None else cast("int", torch.sym_max(longest, size))
    return longest
