"""Goes between tensors as the caller stores them and the canonical views that backends take.

Autograd sees only the stored tensors, so the views add no nodes to its graph.
csrc/bindings/launch.cpp makes the same views for the kernels that run from addresses.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from te_attn._core import operands as table
from te_attn._core.operands import CAPTURED, DIFFERENTIABLE, Gradients, Inputs, Operand, Operands
from te_attn._core.options import Options


class Spec(NamedTuple):
    """A contiguous tensor that is yet to be allocated."""

    shape: tuple[int, ...]
    dtype: torch.dtype


def output_dtype(q: Tensor) -> torch.dtype:
    return torch.bfloat16 if q.dtype == torch.float8_e4m3fn else q.dtype


def e4m3_inputs(operands: Operands) -> str:
    """As `Problem.e4m3`."""
    if operands.q.dtype == torch.float8_e4m3fn:
        return "qkv"
    return "kv" if operands.k is not None and operands.k.dtype == torch.float8_e4m3fn else ""


def statistics_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def dtype_for(operand: Operand, tensor: Tensor, q: Tensor) -> torch.dtype:
    """The dtype in which backends take `tensor`."""
    if operand.dtype == "input or float32":
        return tensor.dtype if tensor.dtype == output_dtype(q) else torch.float32
    if operand.dtype == "own" or (operand.dtype == "input" and tensor.dtype == torch.float8_e4m3fn):
        return tensor.dtype
    if operand.dtype == "statistic":
        return statistics_dtype(q.dtype)
    return q.dtype if operand.dtype == "input" else getattr(torch, operand.dtype)


def canonical(operands: Sequence[Any], options: Options) -> Inputs:
    stored = Operands(*operands)
    q, k, v = _matrices(stored.q, stored.k, stored.v, options)
    pairs = zip(table.TABLE, stored._replace(q=q, k=k, v=v), strict=True)
    inputs = table.nest([x if x is None else _with_rank(name, x) for name, x in pairs])
    if stored.q_padding is not None and stored.q_padding is stored.kv_padding:
        return inputs._replace(kv_rows=inputs.kv_rows._replace(padding=inputs.q_rows.padding))
    return inputs


def keyword_operands(operands: Sequence[Any]) -> dict[str, Tensor]:
    """The views of those that are given, and that `Inputs` does not hold."""
    given = {name: operands[table.PLACES[name]] for name in table.BY_KEYWORD}
    return {name: _with_rank(name, x) for name, x in given.items() if x is not None}


def canonical_gradients(stored: Sequence[Any], options: Options) -> tuple[Gradients, Any]:
    """Those that `Gradients` holds, and the others as keywords."""
    named = dict(zip(DIFFERENTIABLE, stored, strict=True))
    dq, dk, dv = _matrices(named.pop("q"), named.pop("k"), named.pop("v"), options)
    gradients = Gradients(dq, dk, dv, named.pop("bias"), named.pop("sink"))
    others = {f"d{name}": _with_rank(name, x) for name, x in named.items() if x is not None}
    return gradients, others


def _with_rank(name: str, tensor: Tensor) -> Tensor:
    if excess := tensor.dim() - table.TABLE[name].rank:
        return tensor.flatten(0, excess) if excess > 0 else tensor[(None,) * -excess]
    return tensor


def as_operands(inputs: Inputs, options: Options, **others: Tensor) -> Operands:
    """Canonical inputs, back in their formats, and those given by keyword. They are not packed."""
    q, kv = options.q_format, options.kv_format
    return table.flatten(inputs)._replace(
        **others, q=_as_stored(inputs.q, q), k=_as_stored(inputs.k, kv), v=_as_stored(inputs.v, kv)
    )


def split_heads(merged: Tensor, inputs: Inputs, q_format: str) -> Tensor:
    """The canonical view of an output, or of its gradient."""
    heads = (inputs.q.shape[2], inputs.v.shape[3])
    return _as_canonical(torch.unflatten(merged, -1, heads), q_format)


def merge_heads(out: Tensor, q_format: str) -> Tensor:
    """A canonical output as the module returns it."""
    return _as_stored(out, q_format).flatten(-2)


def _as_canonical(tensor: Tensor, tensor_format: str) -> Tensor:
    if tensor_format == "sbhd":
        return tensor.transpose(0, 1)
    return tensor.unsqueeze(0) if tensor_format == "thd" else tensor


def _as_stored(view: Tensor, tensor_format: str) -> Tensor:
    return view.squeeze(0) if tensor_format == "thd" else _as_canonical(view, tensor_format)


def _matrices(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Sequence[Tensor]:
    if options.heads_first:
        return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    if options.packing == "qkv":
        return _as_canonical(q, options.q_format).unbind(options.packed_axis)
    q = _as_canonical(q, options.q_format)
    k = _as_canonical(k, options.kv_format)
    if options.packing == "kv":
        return q, *k.unbind(options.packed_axis)
    return q, k, _as_canonical(v, options.kv_format)


def result_specs(inputs: Inputs, options: Options, needs_grad: bool) -> list[Spec | None]:
    """Those of `Results`."""
    entries, rows, heads, _ = inputs.q.shape
    leading = {"bshd": (entries, rows), "sbhd": (rows, entries), "thd": (rows,)}[options.q_format]
    out = Spec((*leading, heads * inputs.v.shape[3]), output_dtype(inputs.q))
    lse = Spec((entries, heads, rows), statistics_dtype(inputs.q.dtype))
    lse_residual = lse if needs_grad or inputs.bias is not None or options.score_function else None
    out_residual = out if needs_grad and options.precise and out.dtype.itemsize == 2 else None
    return [out, lse, lse_residual, lse if options.return_max_logit else None, out_residual]


def gradient_specs(operands: Operands, options: Options, needs_bias_grad: bool) -> list[Any]:
    """Only the gradients of a bias and of captured tensors cost enough to leave out."""
    wanted = {"bias": needs_bias_grad}
    wanted |= {
        name: options.captured_gradients >> slot & 1 > 0 for slot, name in enumerate(CAPTURED)
    }
    likes = [getattr(operands, name) if wanted.get(name, True) else None for name in DIFFERENTIABLE]
    return [None if like is None else Spec(tuple(like.shape), like.dtype) for like in likes]
