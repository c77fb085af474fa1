"""The op for ordinary tensors outside any tracer, where host time counts."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from te_attn._backends.base import Inputs
from te_attn._backends.flash import pack_mask
from te_attn._ops import layout, library, repeat
from te_attn._options import Options
from te_attn._selection.record import Record
from te_attn._selection.selector import FORCED

ORDINARY = (Tensor, torch.nn.Parameter)


def attend(
    stored: Inputs,
    tensors: tuple[Any, ...],
    options: Options,
    needs_grad: bool,
    record: Record | None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The output with its heads merged, the log-sum-exp and the row maxima."""
    if needs_grad:
        call: list[Any] = [stored, tensors, options]
        _apply(call, *tensors[:5])
        (merged, lse, _, row_max), selection = call
    else:
        (merged, lse, _, row_max), selection = repeat.forward(
            stored, tensors, options, False, False
        )
    if record is not None:
        record.latest = selection
    return merged, lse, row_max


class _Attention(torch.autograd.Function):
    """Takes the call as a list, then the first five of its tensors, which are differentiable.

    The forward leaves all its results in that list. Autograd spends time on each that it is shown,
    so it sees only those that need a gradient.
    """

    @staticmethod
    def forward(ctx: Any, call: list[Any], *differentiable: Tensor | None) -> Any:
        stored, tensors, options = call
        needs_bias_grad = stored.bias is not None and ctx.needs_input_grad[4]
        if stored.mask is not None and stored.packed_mask is None and stored.q.element_size() == 2:
            # Once for both passes, and for any backend: a checkpoint's rerun must save the same.
            stored = stored._replace(packed_mask=pack_mask(stored.mask))
            tensors = layout.flatten(stored)
        call[:] = results, selection = repeat.forward(
            stored, tensors, options, True, needs_bias_grad
        )
        if selection.reason == FORCED:  # autograd's threads may not see use_backend
            options = options._replace(backend=selection.backend)
        ctx.call = options, selection
        ctx.save_for_backward(*tensors, *results[:3], None)
        if not options.return_lse:
            return results[0]
        ctx.set_materialize_grads(False)
        return results[:2]

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None = None) -> Any:
        saved, (options, selection) = ctx.saved_tensors, ctx.call
        if (
            dout is None
            or torch.is_grad_enabled()
            or torch._C._len_torch_dispatch_stack()
            or not are_plain((dout, dlse))
        ):
            *tensors, merged, lse, residual, _ = saved
            residual = lse.new_empty(0) if residual is None else residual
            results = (merged, lse, residual, library.as_choice(selection.backend))
            needed = ctx.needs_input_grad[1:]
            return None, *library.call_backward(tensors, options, needed, results, dout, dlse)
        return None, *repeat.backward(
            selection.backend, selection.problem, options, saved, dout, dlse
        )


# Function.apply adds only what torch.func needs, and its tensors never come here.
_apply = super(torch.autograd.Function, _Attention).apply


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
