"""Runs a pass on tensors as the caller holds them, and repeats known passes at little cost.

Most calls have the form of an earlier one. Their views, problem and kernel arguments are then the
same too. So where a backend has offered a `Repeat`, it is launched with only the new addresses.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from te_attn import _extension
from te_attn._backends.base import Outputs, Repeat
from te_attn._ops import forms, layout, replay
from te_attn._ops.execute import run_backward, run_forward
from te_attn._options import Options
from te_attn._problem import Problem
from te_attn._selection import Selection
from te_attn._selection.settings import in_backward

Results = tuple[Tensor, Tensor, Any, Any]  # as Outputs, but with the heads of `out` merged
Again = Callable[[tuple[Any, ...]], Any]  # a pass's results, from other tensors of its form


class Forward(NamedTuple):
    """How a forward was done."""

    selection: Selection
    again: Again | None


def forward(
    tensors: tuple[Any, ...], options: Options, needs_grad: bool, needs_bias_grad: bool
) -> tuple[Results, Forward]:
    """`tensors` is the inputs as stored, flattened."""
    values = forms.of_plain_tensors(tensors)
    form = values, options, needs_grad, needs_bias_grad, forms.of_surroundings()
    if (done := forms.known.get(form)) and not (options.dropout and in_backward()):
        if options.dropout:
            inputs = layout.canonical(layout.unflatten(tensors), options)
            replay.remember(inputs, options, done.selection.backend)
        return done.again(tensors), done

    inputs = layout.canonical(layout.unflatten(tensors), options)
    merged, outputs = layout.allocate_outputs(inputs, options, needs_grad)
    results = (merged, *outputs[1:])
    selection, repeat = run_forward(inputs, options, outputs, needs_grad, needs_bias_grad)
    again = _repeater(repeat, tensors, results) if values else None
    done = Forward(selection, again)
    if again:
        forms.remember(form, done)
    return results, done


def backward(
    backend: str, problem: Problem, options: Options, given: tuple[Any, ...]
) -> Sequence[Any]:
    """The first five tensors' gradients, or None.

    `given` is the flat inputs, the results, dout, and dlse, which is contiguous.
    """
    values = forms.of_plain_tensors(given)
    form = values, options, backend, problem, forms.of_kernel_switches()
    if again := forms.known.get(form):
        return again(given)

    stored, (*results, dout, dlse) = layout.unflatten(given), given[-6:]
    inputs = layout.canonical(stored, options)
    out, split_dout = (layout.split_heads(x, inputs, options.q_format) for x in (results[0], dout))
    whole, gradients = layout.allocate_gradients(stored, options, problem.needs_bias_grad)
    outputs = Outputs(out, *results[1:])
    repeat = run_backward(backend, problem, inputs, options, outputs, split_dout, dlse, gradients)
    if values and (again := _repeater(repeat, given, tuple(whole))):
        forms.remember(form, again)
    return whole


def _repeater(repeat: object, given: tuple[Any, ...], results: tuple[Any, ...]) -> Again | None:
    if not isinstance(repeat, Repeat):
        return None
    views = _extension.part("Tensors")(*repeat.tensors)
    allocators = tuple(map(_allocator, results))
    return _extension.part("repeater")(repeat.launch, views, given, results, allocators)


def _allocator(like: Tensor | None) -> Callable[[], Tensor] | None:
    if like is None:
        return None
    empty = _extension.ALLOCATORS[like.device.type]
    return partial(empty, tuple(like.shape), like.stride(), like.dtype)
