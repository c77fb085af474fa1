"""The differentiable op, by whichever route suits the tensors and torch's present mode."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from te_attn._backends.base import Inputs
from te_attn._ops import eager, higher_order, layout
from te_attn._ops.supplies import draw_seed
from te_attn._options import Options
from te_attn._selection.record import Record


class Result(NamedTuple):
    out: Tensor
    lse: Tensor  # [batch, heads, seq], or [1, heads, tokens]; differentiable under `return_lse`
    max_logit: Tensor | None  # [heads]


def attend_stored(stored: Inputs, options: Options, record: Record | None = None) -> Result:
    """Attention over tensors as the caller holds them. The output has its heads merged."""
    if higher_order.is_transformed(stored):
        out, lse, row_max = higher_order.attend_transformed(stored, options, record)
    else:
        out, lse, row_max = _run_op(stored, options, record)
    return Result(out, lse, max_logit(row_max, out.dtype) if options.return_max_logit else None)


def _run_op(stored: Inputs, options: Options, record: Record | None) -> tuple[Tensor, Tensor, Any]:
    if options.dropout and stored.seed is None:
        stored = stored._replace(seed=draw_seed(stored.q.device))
    tensors = layout.flatten(stored)
    needs_grad = torch.is_grad_enabled() and _any_requires_grad(tensors[:5])
    if torch.compiler.is_compiling() or _needs_dispatcher(tensors):
        needs_bias_grad = needs_grad and _any_requires_grad((stored.bias,))
        key = None if record is None or not _keeps_records(stored.q) else record.key
        names_choice = needs_grad or options.dropout or key is not None
        op = torch.ops.te_attn.attention if names_choice else torch.ops.te_attn.inference
        out, lse, _, row_max, _ = op(*tensors, *options, needs_grad, needs_bias_grad, key)
        return out, lse, row_max
    return eager.attend(stored, tensors, options, needs_grad, record)


def max_logit(row_max: Tensor, dtype: torch.dtype) -> Tensor:
    """The largest of each head's row maxima."""
    if row_max.numel() == 0:
        return row_max.new_full((row_max.shape[1],), -math.inf, dtype=dtype)
    return row_max.amax((0, 2)).to(dtype)


def _any_requires_grad(tensors: tuple[Tensor | None, ...]) -> bool:
    for tensor in tensors:  # noqa: SIM110 - any() over a generator takes three times as long
        if tensor is not None and tensor.requires_grad:
            return True
    return False


def _needs_dispatcher(tensors: tuple[Any, ...]) -> bool:
    return (
        not eager.are_plain(tensors)
        or tensors[0].is_meta
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._get_tracing_state() is not None
    )


def _keeps_records(q: Tensor) -> bool:
    """An exported graph outlives its module, and fake tensors do not mix with a real key."""
    if torch.compiler._is_exporting_flag:  # torch 2.9 traces is_exporting() as always true
        return False
    return torch.compiler.is_dynamo_compiling() or (type(q) in eager.ORDINARY and not q.is_meta)
