"""Attention of a step's new tokens over everything cached."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from te_attn._core.operands import DIFFERENTIABLE, Operands
from te_attn._core.options import Options
from te_attn._torch.inference.params import InferenceParams
from te_attn._torch.inference.per_score import check_bias_and_mask, fit_to_bias
from te_attn._torch.inference.tree import attend_tree
from te_attn._torch.op.attend import Result, attend_checked
from te_attn._torch.selection.record import Record


def attend_cached(
    params: InferenceParams, layer_number: int, new: Operands, options: Options, record: Record
) -> Result:
    """Append the new keys and values, then attend."""
    batch, longest = _extent_of_step(params, new, options)
    check_bias_and_mask(params, new, options, batch, longest)
    params._claim_layer(layer_number, record)
    _, _, lengths, totals, _, _ = params.step(layer_number, new.k, new.v, options.q_format)
    pages = params.cache_manager.pages_of(layer_number)
    if batch < params.max_batch_size:
        lengths, totals = lengths[: batch + 1], totals[: batch + 1]
        if pages.table is None:
            pages = pages._replace(k=pages.k[:batch], v=pages.v[:batch])
        else:
            pages = pages._replace(table=pages.table[:batch])
    pages, bias = fit_to_bias(pages, new.bias)
    cached = new._replace(
        k=pages.k,
        v=pages.v,
        bias=bias,
        q_cu_seqlens=lengths,
        kv_cu_seqlens=totals,
        page_table=pages.table,
        k_descale=pages.k_descale,
        v_descale=pages.v_descale,
    )
    cached_options = options._replace(
        kv_format="paged" if params.is_paged else "bshd",
        mask_type="padding_causal_bottom_right" if "causal" in options.mask_type else "padding",
        bottom_right=True,  # the new tokens are the last ones
        max_seqlen_q=longest,
        max_seqlen_kv=None,
    )
    if options.score_function:  # it must see each new token's position in the whole sequence
        cached = cached._replace(q_offsets=(totals - lengths).diff())
        cached_options = cached_options._replace(bottom_right=False)
    with torch.no_grad():
        if new.mask is None:
            out, lse, max_logit = attend_checked(cached, cached_options, record)
        else:
            out, lse, max_logit = attend_tree(new, cached, cached_options, record)
    if torch.is_grad_enabled():
        out = _NoGradient.apply(out, *[getattr(new, name) for name in DIFFERENTIABLE])
    return out, lse, max_logit


def _extent_of_step(params: InferenceParams, new: Operands, options: Options) -> tuple[int, int]:
    """The batch, and the most queries in a sequence. For thd, a bias or a mask may give them."""
    if options.q_format != "thd":
        sequence_axis = int(options.q_format == "bshd")
        return new.q.shape[1 - sequence_axis], new.q.shape[sequence_axis]
    batch, longest = params.max_batch_size, min(params._longest_step, new.q.shape[0])
    for scores in (new.bias, new.mask):
        if scores is not None:
            entries, _, rows, _ = (1,) * (4 - scores.dim()) + scores.shape
            batch = batch if entries == 1 else min(entries, params.max_batch_size)
            longest = longest if rows == 1 else rows
    return batch, longest


class _NoGradient(torch.autograd.Function):
    """Lets a model decode with autograd on, without ever passing back a partial gradient."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, *sources: Tensor) -> Tensor:
        ctx.mark_dirty(out)
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> Any:
        raise RuntimeError("attention with inference_params has no gradient; train without it")
