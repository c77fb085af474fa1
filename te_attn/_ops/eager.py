"""The op for ordinary tensors outside any tracer, where host time counts."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from te_attn._backends.flash import pack_mask
from te_attn._ops import layout, library, repeat
from te_attn._ops.forms import ORDINARY
from te_attn._ops.result import Result, max_logit
from te_attn._ops.saved import check_saved, check_storage, describe_saved
from te_attn._options import Options
from te_attn._selection.record import Record
from te_attn._selection.selector import FORCED

_MASK, _PACKED_MASK = map(layout.FLAT_NAMES.index, ("mask", "packed_mask"))


def attend(
    tensors: tuple[Any, ...],
    options: Options,
    needs_grad: bool,
    record: Record | None,
    known: repeat.Forward | None = None,
) -> tuple[Result, repeat.Forward]:
    """`known` is what an earlier call of this form returned."""
    if needs_grad:
        call: list[Any] = [tensors, options, known]
        _apply(call, *tensors[:5])
        (merged, lse, _, row_max), forward = call
    elif known and known.again:
        (merged, lse, _, row_max), forward = known.again(tensors), known
    else:
        (merged, lse, _, row_max), forward = repeat.forward(tensors, options, False, False)
    if record is not None:
        record.latest = forward.selection
    return (merged, lse, None if row_max is None else max_logit(row_max, merged.dtype)), forward


class _Attention(torch.autograd.Function):
    """Takes the call as a list, then the first five of its tensors, which are differentiable.

    The forward leaves all its results in that list. Autograd spends time on each that it is shown,
    so it sees only those that need a gradient.
    """

    @staticmethod
    def forward(ctx: Any, call: list[Any], *differentiable: Tensor | None) -> Any:
        tensors, options, forward = call
        if tensors[_MASK] is not None:
            tensors = _with_packed_mask(tensors)
        if forward:
            results = forward.again(tensors)
        else:
            results, forward = repeat.forward(tensors, options, True, ctx.needs_input_grad[4])
        call[:] = results, forward
        ctx.call = options, forward.selection, describe_saved((*tensors, *results[:3]))
        ctx.save_for_backward(*tensors, *results[:3], None)
        if not options.return_lse:
            return results[0]
        ctx.set_materialize_grads(False)
        return results[:2]

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None = None) -> Any:
        saved, (options, selection, described) = ctx.saved_tensors, ctx.call
        check_saved(saved, described)
        if selection.reason == FORCED:  # autograd's threads may not see use_backend
            options = options._replace(backend=selection.backend)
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
        check_storage(saved)
        given = *saved, dout, None if dlse is None else dlse.contiguous()
        return None, *repeat.backward(selection.backend, selection.problem, options, given)


def _with_packed_mask(tensors: tuple[Any, ...]) -> tuple[Any, ...]:
    """Once for both passes, and for any backend: a checkpoint's rerun must save the same."""
    if tensors[_PACKED_MASK] is not None or tensors[0].element_size() != 2:
        return tensors
    return *tensors[:_PACKED_MASK], pack_mask(tensors[_MASK]), *tensors[_PACKED_MASK + 1 :]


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
