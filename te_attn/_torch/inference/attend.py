"""Attention of a step's new tokens over everything cached."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from te_attn._core.operands import Operands
from te_attn._core.options import Options
from te_attn._torch.inference.params import InferenceParams
from te_attn._torch.op.attend import Result, attend_checked
from te_attn._torch.selection.record import Record


def attend_cached(
    params: InferenceParams, layer_number: int, new: Operands, options: Options, record: Record
) -> Result:
    """Append the new keys and values, then attend."""
    batch = params.max_batch_size
    if options.q_format != "thd":
        batch = new.q.shape[options.q_format == "sbhd"]
    params._claim_layer(layer_number, record)
    keys, values, lengths, totals, _, _ = params.step(layer_number, new.k, new.v, options.q_format)
    page_table = params.cache_manager.page_table
    if page_table is None:
        keys, values = keys[:batch], values[:batch]
    cached = new._replace(
        k=keys,
        v=values,
        q_cu_seqlens=lengths[: batch + 1],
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
