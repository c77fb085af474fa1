"""The op for ordinary tensors outside any tracer, where host time counts."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from te_attn._backends.base import Inputs
from te_attn._backends.flash import pack_mask
from te_attn._ops import layout, library, repeat
from te_attn._ops.describe import describe_problem
from te_attn._options import Options
from te_attn._selection import choose, current_settings
from te_attn._selection.record import Record

ORDINARY = (Tensor, torch.nn.Parameter)


def infer(
    stored: Inputs, tensors: tuple[Any, ...], options: Options, record: Record | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """A forward that no backward will follow."""
    (merged, lse, _, row_max), selection = repeat.forward(stored, tensors, options, False, False)
    if record is not None:
        record.latest = selection
    return merged, lse, row_max


class Attention(torch.autograd.Function):
    """Takes the call, then the first five of its flattened tensors, which are differentiable."""

    @staticmethod
    def forward(
        ctx: Any,
        call: tuple[Inputs, tuple[Any, ...], Options, Record | None],
        *differentiable: Tensor | None,
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        stored, tensors, options, record = call
        needs_bias_grad = ctx.needs_input_grad[4]
        if stored.mask is not None and stored.packed_mask is None:
            stored = _with_packed_mask(stored, options, needs_bias_grad)
            tensors = layout.flatten(stored)
        results, selection = repeat.forward(stored, tensors, options, True, needs_bias_grad)
        merged, lse, residual, row_max = results
        ctx.options, ctx.selection = options, selection
        if record is not None:
            record.latest = selection
        ctx.save_for_backward(merged, lse, residual, *tensors)
        ctx.set_materialize_grads(False)
        if row_max is not None:
            ctx.mark_non_differentiable(row_max)
        return merged, lse, row_max

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None, _: None) -> Any:
        merged, lse, residual, *tensors = ctx.saved_tensors
        if (
            torch.is_grad_enabled()
            or torch._C._len_torch_dispatch_stack()
            or not are_plain((dout, dlse))
        ):
            residual = lse.new_empty(0) if residual is None else residual
            results = (merged, lse, residual, library.as_choice(ctx.selection.backend))
            needed = ctx.needs_input_grad[1:]
            return None, *library.call_backward(tensors, ctx.options, needed, results, dout, dlse)
        dout = torch.zeros_like(merged) if dout is None else dout
        selection, saved = ctx.selection, (merged, lse, residual, None)
        return None, *repeat.backward(
            selection.backend, selection.problem, tensors, ctx.options, saved, dout, dlse
        )


def _with_packed_mask(stored: Inputs, options: Options, needs_bias_grad: bool) -> Inputs:
    """Flash would otherwise pack the mask again for the backward."""
    assert stored.mask is not None
    settings = current_settings(options.backend)
    problem = describe_problem(layout.canonical(stored, options), options, True, needs_bias_grad)
    if choose(problem, stored.q.device, settings).backend != "flash":
        return stored
    return stored._replace(packed_mask=pack_mask(stored.mask))


def are_plain(tensors: tuple[Any, ...]) -> bool:
    """Whether each one's memory holds its values, so that a kernel can read it.

    That of a subclass may not, nor that of a batch under vmap, a lazy negation or a lazy zero.
    """
    for tensor in tensors:
        if tensor is not None and (
            type(tensor) not in ORDINARY
            or not torch._C._has_storage(tensor)
            or tensor.is_neg()
            or tensor._is_zerotensor()
        ):
            return False
    return True
