"""Attention of a step's new tokens over everything cached."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from te_attn._arguments.qkv import Sizes
from te_attn._arguments.rows import Lengths
from te_attn._inference.params import InferenceParams
from te_attn._operands import Operands
from te_attn._ops.attend import Result, attend_checked
from te_attn._options import Options
from te_attn._selection.record import Record


def step_lengths(params: object, given: Lengths, sizes: Sizes, options: Options) -> Lengths:
    """The lengths of the new tokens, which replace the caller's. Refuses what has no meaning."""
    if not isinstance(params, InferenceParams):
        raise TypeError(f"inference_params is {params!r}; expected a te_attn.InferenceParams")
    if options.mask_type == "arbitrary" or options.bias_type not in ("no_bias", "alibi"):
        raise ValueError("inference_params is set; expected no bias tensor and no 'arbitrary' mask")
    if options.packing:
        raise ValueError("inference_params is set; expected None for qkv_layer and kv_layer")
    pairs = zip(given[2:], given[:2], strict=True)
    if any(padded is not None and padded is not real for padded, real in pairs):
        raise ValueError("inference_params is set; expected None for both cu_seqlens_*_padded")
    if sizes.seq_q != sizes.seq_kv:
        raise ValueError(
            f"query_layer has {sizes.seq_q} rows and key_layer {sizes.seq_kv}; "
            "with inference_params both must hold the same new tokens"
        )
    lengths = params.cu_seqlens_q
    if options.q_format != "thd":
        params._check_extent((sizes.batch, sizes.seq_q))
        lengths = lengths[: sizes.batch + 1]
    return lengths, lengths, None, None


def attend_cached(
    params: InferenceParams, layer_number: int, new: Operands, options: Options, record: Record
) -> Result:
    """Append the new keys and values, then attend. `new` has the lengths of `step_lengths`."""
    params._claim_layer(layer_number, record)
    keys, values, _, totals, _, _ = params.step(layer_number, new.k, new.v, options.q_format)
    batch = new.q_cu_seqlens.shape[0] - 1
    page_table = params.cache_manager.page_table
    if page_table is None:
        keys, values = keys[:batch], values[:batch]
    cached = new._replace(
        k=keys,
        v=values,
        kv_cu_seqlens=totals[: batch + 1],
        page_table=None if page_table is None else page_table[:batch],
    )
    options = options._replace(
        kv_format="paged" if params.is_paged else "bshd",
        mask_type="padding_causal_bottom_right" if "causal" in options.mask_type else "padding",
        bottom_right=True,  # the new tokens are the last ones
        max_seqlen_q=min(params._longest_step, new.q.shape[0]),
        max_seqlen_kv=None,
    )
    with torch.no_grad():
        out, lse, max_logit = attend_checked(cached, options, record)
    if torch.is_grad_enabled():
        out = _NoGradient.apply(out, new.q, new.k, new.v)
    return out, lse, max_logit


class _NoGradient(torch.autograd.Function):
    """Lets a model decode with autograd on, without ever passing back a partial gradient."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, *sources: Tensor) -> Tensor:
        ctx.mark_dirty(out)
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> Any:
        raise RuntimeError("attention with inference_params has no gradient; train without it")
