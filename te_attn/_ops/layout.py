"""Goes between tensors as the caller holds them and the canonical views that backends take.

Autograd sees only the caller's form, so the views add no nodes to its graph.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from te_attn._backends.base import Gradients, Inputs, Outputs, Rows
from te_attn._options import Options


def _as_canonical(tensor: Tensor, tensor_format: str) -> Tensor:
    if tensor_format == "sbhd":
        return tensor.transpose(0, 1)
    return tensor.unsqueeze(0) if tensor_format == "thd" else tensor


def as_stored(view: Tensor, tensor_format: str) -> Tensor:
    """A canonical view, back in its format."""
    return view.squeeze(0) if tensor_format == "thd" else _as_canonical(view, tensor_format)


def _views(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Sequence[Tensor]:
    if options.packing == "qkv":
        return _as_canonical(q, options.q_format).unbind(options.packed_axis)
    q = _as_canonical(q, options.q_format)
    k = _as_canonical(k, options.kv_format)
    if options.packing == "kv":
        return q, *k.unbind(options.packed_axis)
    return q, k, _as_canonical(v, options.kv_format)


def canonical(stored: Inputs, options: Options) -> Inputs:
    """`stored` has q, k and v in their formats, and None for those that packing replaces."""
    if options.q_format == options.kv_format == "bshd" and not options.packing:
        return stored
    return Inputs._make((*_views(stored.q, stored.k, stored.v, options), *stored[3:]))


def split_heads(merged: Tensor, inputs: Inputs, q_format: str) -> Tensor:
    """The canonical view of an output, or of its gradient."""
    heads = (inputs.q.shape[2], inputs.v.shape[3])
    return _as_canonical(torch.unflatten(merged, -1, heads), q_format)


def merge_heads(out: Tensor, q_format: str) -> Tensor:
    """A canonical output as the module returns it."""
    return as_stored(out, q_format).flatten(-2)


def statistics_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def allocate_outputs(
    inputs: Inputs, options: Options, needs_grad: bool = False
) -> tuple[Tensor, Outputs]:
    """The output with its heads merged, and everything that a backend fills."""
    q = inputs.q
    entries, rows, heads, _ = q.shape
    head_size = inputs.v.shape[3]
    if options.q_format == "sbhd":
        merged = q.new_empty((rows, entries, heads * head_size))
        out = merged.view(rows, entries, heads, head_size).transpose(0, 1)
    else:
        leading = (rows,) if options.q_format == "thd" else (entries, rows)
        merged = q.new_empty((*leading, heads * head_size))
        out = merged.view(entries, rows, heads, head_size)
    lse = q.new_empty((entries, heads, rows), dtype=statistics_dtype(q.dtype))
    residual = torch.empty_like(lse) if needs_grad or inputs.bias is not None else None
    row_max = torch.empty_like(lse) if options.return_max_logit else None
    return merged, Outputs(out, lse, residual, row_max)


def allocate_gradients(
    stored: Inputs, options: Options, needs_bias_grad: bool
) -> tuple[list[Any], Gradients]:
    """The gradients of q, k, v, the bias and the sink as stored, and as a backend takes them."""
    wanted = (stored.q, stored.k, stored.v, stored.bias if needs_bias_grad else None, stored.sink)
    whole: list[Any] = [None if like is None else like.new_empty(like.shape) for like in wanted]
    dq, dk, dv = _views(whole[0], whole[1], whole[2], options)
    return whole, Gradients(dq, dk, dv, whole[3], whole[4])


FLAT_NAMES = (
    *("q", "k", "v", "bias", "sink"),  # the differentiable ones come first
    *("mask", "packed_mask", "slopes", "seed", "page_table"),
    *(f"{side}_{name}" for side in ("q", "kv") for name in Rows._fields),
)


def flatten(inputs: Inputs) -> tuple[Any, ...]:
    """Every tensor, in the order of `FLAT_NAMES`."""
    q, k, v, q_rows, kv_rows, bias, mask, packed_mask, slopes, sink, seed, page_table = inputs
    return q, k, v, bias, sink, mask, packed_mask, slopes, seed, page_table, *q_rows, *kv_rows


def unflatten(tensors: Sequence[Any]) -> Inputs:
    q, k, v, bias, sink, mask, packed_mask, slopes, seed, page_table = tensors[:10]
    q_rows, kv_rows = Rows._make(tensors[10:14]), Rows._make(tensors[14:18])
    return Inputs(q, k, v, q_rows, kv_rows, bias, mask, packed_mask, slopes, sink, seed, page_table)
