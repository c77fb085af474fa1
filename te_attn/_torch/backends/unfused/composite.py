"""Attention in torch's own operations, for torch.func, forward mode and second derivatives.

It holds every score, and pads packed sequences to the longest.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from te_attn._core.operands import Inputs, Rows
from te_attn._core.options import Options
from te_attn._core.score.program import ScoreFunction
from te_attn._torch.backends.unfused.dropout import kept_scores
from te_attn._torch.backends.unfused.passes import rounds_float32_products
from te_attn._torch.block_mask import hidden_scores
from te_attn._torch.score.evaluate import evaluate


class _Side(NamedTuple):
    real: Tensor  # [batch, rows]
    positions: Tensor  # [batch, rows], counted from the corner that aligns the two sides
    indices: Tensor  # the same, counted from the start
    storage: Tensor | None  # [batch, rows]: where each lies in a packed buffer

    def take(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        """[batch, heads, rows, d], with zeros for padding."""
        rows = tensor[: len(self.real)] if self.storage is None else tensor[0, self.storage]
        return rows.masked_fill(~self.real[..., None, None], 0).transpose(1, 2).to(dtype)

    def restore(self, values: Tensor, tokens: int, fill: float) -> Tensor:
        """[batch, heads, rows, d] as [batch, rows, heads, d], or as [1, tokens, heads, d]."""
        values = values.transpose(1, 2).masked_fill(~self.real[..., None, None], fill)
        if self.storage is None:
            return values
        index = self.storage.masked_fill(~self.real, tokens).flatten()
        blank = values.new_full((tokens + 1, *values.shape[2:]), fill)
        return blank.index_put((index,), values.flatten(0, 1))[None, :tokens]


def _side(
    tensor: Tensor, rows: Rows, batch: int, is_packed: bool, longest: int | None, from_end: bool
) -> _Side:
    stored = tensor.shape[1]
    length = longest if is_packed and longest is not None and stored else stored
    index = torch.arange(length, device=tensor.device).expand(batch, length)
    real = index >= 0 if rows.padding is None else ~rows.padding
    storage = None
    if rows.cu_seqlens is not None:
        real = index < rows.cu_seqlens[: batch + 1].diff()[:, None]
        if is_packed:
            starts = rows.cu_seqlens if rows.starts is None else rows.starts
            storage = (starts[:batch, None] + index).clamp(0, stored - 1)
    positions = indices = index if rows.offsets is None else index + rows.offsets[:, None]
    if from_end and length:
        positions = positions - ((index + 1) * real).amax(1, keepdim=True)
    return _Side(real, positions, indices, storage)


def composite_attention(
    inputs: Inputs, options: Options, **captured: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, lse and row maxima."""
    q, k, v, q_rows, kv_rows = inputs.q, inputs.k, inputs.v, inputs.q_rows, inputs.kv_rows
    if inputs.page_table is not None:
        k, v = k[inputs.page_table].flatten(1, 2), v[inputs.page_table].flatten(1, 2)
    packed_q, packed_kv = options.q_format == "thd", options.kv_format == "thd"
    batch = len(q_rows.cu_seqlens) - 1 if packed_q else len(q)
    queries = _side(q, q_rows, batch, packed_q, options.max_seqlen_q, options.bottom_right)
    keys = _side(k, kv_rows, batch, packed_kv, options.max_seqlen_kv, options.bottom_right)
    stated = torch.promote_types(q.dtype, torch.float32)
    dtype = torch.float64 if rounds_float32_products(q.is_cuda) else stated
    distance = keys.positions[:, None, None] - queries.positions[:, None, :, None]
    in_window = _in_window(distance, options.window, queries, keys)
    keys = keys._replace(real=in_window.any(2)[:, 0])  # the others may hold anything
    k, v = (keys.take(x, dtype).repeat_interleave(q.shape[2] // x.shape[2], 1) for x in (k, v))

    with torch.autocast("cuda" if q.is_cuda else "cpu", enabled=False):
        products = queries.take(q, dtype) @ k.mT
        mask = inputs.mask
        if inputs.mask_blocks is not None:
            mask = hidden_scores(inputs.mask_blocks, inputs.mask_bits, *products.shape[2:])
        visible = in_window if mask is None else in_window & ~mask
        scale = q.shape[3] ** -0.5 if options.scale is None else options.scale
        scores = products * scale
        if options.softcap:
            scores = options.softcap * torch.tanh(scores / options.softcap)
        if options.score_function:
            scores = _modified(scores, visible, options, queries, keys, [*captured.values()])
        scores = torch.where(visible, _biased(scores, inputs, options, scale, distance), -math.inf)
        probs, lse, row_max = _softmax(scores, inputs.sink, queries.real[:, None, :, None])
        if options.dropout:
            pattern = (scores.shape, options.dropout, options.head_offset, options.batch_offset)
            kept = kept_scores(inputs.seed, *pattern)
            probs = probs * kept / (1 - options.dropout)
        out = queries.restore(probs @ v, q.shape[1], 0).to(q.dtype)
    lse, row_max = (queries.restore(x, q.shape[1], -math.inf)[..., 0].mT for x in (lse, row_max))
    return out, lse.to(stated), row_max.to(stated)


def _modified(
    scores: Tensor, visible: Tensor, options: Options, queries: _Side, keys: _Side, captured: Any
) -> Tensor:
    function = ScoreFunction.from_text(options.score_function or "")
    if function.program.gradient is not None:
        raise ValueError(
            "score_mod_bprop is set; expected None under torch.func and for a second derivative"
        )

    def where_visible(values: Tensor) -> Tensor:
        """A derivative may be NaN elsewhere."""
        return torch.where(visible, values, values.detach())

    batch, heads = (torch.arange(size, device=scores.device) for size in scores.shape[:2])
    arguments = {
        "score": where_visible(scores),
        "batch": batch.view(-1, 1, 1, 1) + options.batch_offset,
        "head": heads.view(-1, 1, 1) + options.head_offset,
        "q_index": queries.indices[:, None, :, None],
        "kv_index": keys.indices[:, None, None],
    }

    def load(slot: int, indices: Sequence[Tensor]) -> Tensor:
        return where_visible(captured[slot][tuple(indices)])

    return evaluate(function, function.program.result, arguments, captured, load).expand_as(scores)


def _biased(
    scores: Tensor, inputs: Inputs, options: Options, scale: float, distance: Tensor
) -> Tensor:
    if inputs.bias is not None:
        bias = inputs.bias.to(scores.dtype)
        scores = scores + (bias * scale if options.bias_type == "pre_scale_bias" else bias)
    if inputs.slopes is not None:
        scores = scores - inputs.slopes[..., None, None].to(scores.dtype) * distance.abs()
    return scores


def _in_window(distance: Tensor, window: tuple[int, int], queries: _Side, keys: _Side) -> Tensor:
    visible = queries.real[:, None, :, None] & keys.real[:, None, None]
    left, right = window
    if left >= 0:
        visible = visible & (distance >= -left)
    if right >= 0:
        visible = visible & (distance <= right)
    return visible


def _softmax(scores: Tensor, sink: Tensor | None, real: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """No step sees an infinity that would make a derivative of an empty row NaN."""
    nothing = scores.new_full((*scores.shape[:3], 1), -math.inf)
    row_max = torch.cat((scores, nothing), 3).detach().amax(3, keepdim=True)
    extra = nothing if sink is None else torch.where(real, sink[:, None, None], nothing)
    top = torch.maximum(row_max, extra.detach())
    is_empty = top == -math.inf
    top = top.masked_fill(is_empty, 0)
    weights = (scores - top).exp()
    total = (weights.sum(3, keepdim=True) + (extra - top).exp()).masked_fill(is_empty, 1)
    return weights / total, (top + total.log()).masked_fill(is_empty, -math.inf), row_max
