"""Gathers a call's checked tensors into `Inputs`."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor

from te_attn._arguments import rows, scores
from te_attn._arguments.qkv import Sizes
from te_attn._arguments.scalars import integer, is_known
from te_attn._backends.base import Inputs, Rows
from te_attn._options import Options

_ALL_REAL = Rows()


def unread_mask_warning(mask_type: str) -> str:
    """What to tell a caller who gives a mask with this type; empty if the type reads it."""
    if "padding" in mask_type or mask_type == "arbitrary":
        return ""
    return (
        f"attention_mask is not read under attn_mask_type {mask_type!r}. "
        "To apply it, use 'arbitrary' or one of the padding types"
    )


def read_inputs(
    qkv: tuple[Tensor, Tensor, Tensor],
    sizes: Sizes,
    options: Options,
    *,
    attention_mask: Any,
    is_self: bool,
    lengths: rows.Lengths,
    max_seqlens: tuple[Any, Any],
    bias: Any,
    slopes: Any,
    sink: Any,
    shards: int = 1,
) -> tuple[Inputs, Options]:
    """The inputs in the caller's format, and the options with what the tensors add to them."""
    q, k, v = qkv
    mask = packed_mask = None
    if options.mask_type == "arbitrary":
        mask, packed_mask = scores.read_mask(attention_mask, q.device)
    if bias is not None or options.bias_type != "no_bias":
        bias = scores.read_bias(bias, options.bias_type, q)

    if options.q_format == "thd":
        q_rows, kv_rows = rows.packed_rows(lengths, q.device)
        assert q_rows.cu_seqlens is not None
        seq_q = _longest("max_seqlen_q", max_seqlens[0], 2, bias, mask)
        seq_kv = _longest("max_seqlen_kv", max_seqlens[1], 3, bias, mask)
        options = options._replace(max_seqlen_q=seq_q, max_seqlen_kv=seq_kv)
        sizes = Sizes(
            q_rows.cu_seqlens.shape[0] - 1,
            sizes.seq_q if seq_q is None else seq_q,
            sizes.seq_kv if seq_kv is None else seq_kv,
            *sizes[3:],
        )
    else:
        q_rows, kv_rows, options = _dense_rows(attention_mask, lengths, sizes, is_self, options, q)

    if shards > 1:  # a bias or mask spans the keys of all context-parallel ranks
        sizes = sizes._replace(seq_kv=sizes.seq_kv * shards)
    if mask is not None:
        scores.check_broadcasts("attention_mask", mask, sizes)
    if bias is not None:
        scores.check_broadcasts("core_attention_bias", bias, sizes)
    if slopes is not None:
        slopes = scores.read_slopes(slopes, options.bias_type, sizes, q.device)
    if sink is not None:
        sink = scores.read_sink(sink, sizes.heads, q)
    return Inputs(q, k, v, q_rows, kv_rows, bias, mask, packed_mask, slopes, sink), options


def _dense_rows(
    mask: Any, lengths: rows.Lengths, sizes: Sizes, is_self: bool, options: Options, q: Tensor
) -> tuple[Rows, Rows, Options]:
    mask_type = options.mask_type
    cu_q, cu_kv, padded_q, padded_kv = lengths
    if cu_q is not None or cu_kv is not None or padded_q is not None or padded_kv is not None:
        if "padding" not in mask_type and mask_type != "arbitrary":
            padded = "padding" if mask_type == "no_mask" else f"padding_{mask_type}"
            options = options._replace(mask_type=padded)
        return *rows.dense_rows(lengths, sizes, is_self, q.device), options
    if "padding" not in mask_type:
        return _ALL_REAL, _ALL_REAL, options
    if mask is None:
        raise ValueError(
            f"attention_mask is None; attn_mask_type {mask_type!r} expects a padding mask, "
            "or cu_seqlens_q and cu_seqlens_kv"
        )
    return *rows.masked_rows(mask, sizes, is_self, q.device), options


def _longest(name: str, given: Any, axis: int, *per_score: Tensor | None) -> int | None:
    """The bound on a packed sequence's length, which a bias or a mask gives as well."""
    if isinstance(given, Tensor) and torch.compiler.is_compiling():
        given = None  # reading it would break the graph, and the buffer's length is a bound too
    longest = None if given is None else integer(name, given, 0)
    if longest is not None and is_known(longest > sys.maxsize):  # the op takes 64 bits
        longest = sys.maxsize
    for tensor in per_score:
        if tensor is not None and tensor.shape[axis] != 1:
            size = tensor.shape[axis]
            return size if longest is None else torch.sym_max(longest, size)
    return longest
