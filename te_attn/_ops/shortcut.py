"""Takes a call of a known form from the caller's arguments straight to its launch.

Checks that passed once would pass again, and find the same options. So if they handed on the
caller's own tensors, and the pass can be repeated, all that is left is to pick those tensors out.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from te_attn._backends.base import Inputs
from te_attn._ops import dispatch, eager, forms, higher_order, layout
from te_attn._ops.repeat import Forward
from te_attn._ops.result import Result
from te_attn._options import Options
from te_attn._selection.record import Record

Arguments = Any  # a tuple
Reader = Callable[[Options, Any, Arguments], tuple[Inputs, Options]]


class _Shortcut(NamedTuple):
    pick: Callable[[Arguments], tuple[Any, ...]]  # the flat inputs, from the arguments and a None
    options: Options
    needs_grad: bool
    forward: Forward


def attend_given(
    read: Reader, options: Options, context: Hashable, given: Arguments, record: Record | None
) -> Result:
    """`attend_stored` on `read(options, context, given)`, which must depend on nothing else."""
    form = None if is_dynamo_compiling() else _form(options, context, given)
    if form is None:
        return dispatch.attend_stored(*read(options, context, given), record)
    if shortcut := forms.known.get(form):
        pick, options, needs_grad, forward = shortcut
        return eager.attend(pick((*given, None)), options, needs_grad, record, forward)[0]

    stored, options = read(options, context, given)
    tensors = layout.flatten(stored)
    needs_grad = dispatch.needs_gradient(tensors)
    result, forward = eager.attend(tensors, options, needs_grad, record)
    if forward.again and (pick := _picker(tensors, given)):
        forms.remember(form, _Shortcut(pick, options, needs_grad, forward))
    return result


def _form(options: Options, context: Hashable, given: Arguments) -> Hashable | None:
    """None for a call that may need more than `eager.attend`."""
    if options.dropout or dispatch.is_watched() or higher_order.may_be_transformed():
        return None
    if not (values := forms.of_arguments(given)):
        return None
    modes = torch.is_grad_enabled(), torch._C._is_any_autocast_enabled() and _autocast()
    return values, options, context, modes, forms.of_surroundings()


def _autocast() -> Hashable:
    return (
        torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
        torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu"),
    )


def _picker(tensors: tuple[Any, ...], given: Arguments) -> Any:
    """None if the checks made a tensor, or kept one back: they may have read its value."""
    handed_on = {id(tensor) for tensor in tensors if tensor is not None}
    if handed_on != {id(value) for value in given if isinstance(value, Tensor)}:
        return None
    places = {id(value): place for place, value in enumerate((*given, None))}
    return itemgetter(*[places[id(tensor)] for tensor in tensors])
