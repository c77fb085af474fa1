"""The differentiable op, by whichever route suits the tensors and torch's present mode."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from te_attn._backends.base import Inputs
from te_attn._ops import eager, forms, higher_order, layout
from te_attn._ops.result import Result, max_logit
from te_attn._ops.supplies import draw_seed
from te_attn._options import Options
from te_attn._selection.record import Record


def attend_stored(stored: Inputs, options: Options, record: Record | None = None) -> Result:
    """Attention over tensors as the caller holds them. The output has its heads merged."""
    if options.dropout and stored.seed is None:
        stored = stored._replace(seed=draw_seed(stored.q.device))
    if higher_order.is_transformed(stored):
        return _result(*higher_order.attend_transformed(stored, options, record), options)
    tensors = layout.flatten(stored)
    needs_grad = needs_gradient(tensors)
    if not torch.compiler.is_compiling() and not _needs_dispatcher(tensors):
        return eager.attend(tensors, options, needs_grad, record)[0]

    needs_bias_grad = needs_grad and stored.bias is not None and stored.bias.requires_grad
    key = None if record is None or not _keeps_records(stored.q) else record.key
    names_choice = needs_grad or options.dropout or key is not None
    op = torch.ops.te_attn.attention if names_choice else torch.ops.te_attn.inference
    out, lse, _, row_max, _ = op(*tensors, *options, needs_grad, needs_bias_grad, key)
    return _result(out, lse, row_max, options)


def _result(out: Tensor, lse: Tensor, row_max: Tensor, options: Options) -> Result:
    return out, lse, max_logit(row_max, out.dtype) if options.return_max_logit else None


def needs_gradient(tensors: tuple[Any, ...]) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors[:5]:  # any() over a generator takes three times as long
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def is_watched() -> bool:
    """Whether a dispatch mode or a tracer expects to see every op."""
    return torch._C._len_torch_dispatch_stack() > 0 or torch._C._is_tracing()


def _needs_dispatcher(tensors: tuple[Any, ...]) -> bool:
    return not eager.are_plain(tensors) or tensors[0].is_meta or is_watched()


def _keeps_records(q: Tensor) -> bool:
    """An exported graph outlives its module, and fake tensors do not mix with a real key."""
    if _is_exporting():
        return False
    return torch.compiler.is_dynamo_compiling() or (type(q) in forms.ORDINARY and not q.is_meta)


def _is_exporting() -> bool:
    # torch 2.9 traces is_exporting() as always true, and 2.16 no longer has the flag behind it.
    flag = getattr(torch.compiler, "_is_exporting_flag", None)
    return torch.compiler.is_exporting() if flag is None else flag
