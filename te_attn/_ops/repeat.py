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
from te_attn._ops import forms, layout
from te_attn._ops.execute import run_backward, run_forward
from te_attn._options import Options
from te_attn._problem import Problem
from te_attn._selection import Selection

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
    values = forms.of_values(tensors, forms.ORDINARY)
    form = values, options, needs_grad, needs_bias_grad, forms.of_choice(), forms.of_launch()
    if done := forms.known.get(form):
        return done.again(tensors), done

    inputs = layout.canonical(layout.unflatten(tensors), options)
    merged, outputs = layout.allocate_outputs(inputs, options)
    results = (merged, *outputs[1:])
    selection, repeat = run_forward(inputs, options, outputs, needs_grad, needs_bias_grad)
    if not values or not isinstance(repeat, Repeat):
        return results, Forward(selection, None)
    forms.remember(form, done := Forward(selection, _repeater(repeat, tensors, results)))
    return results, done


def backward(
    backend: str,
    problem: Problem,
    options: Options,
    saved: tuple[Any, ...],
    dout: Tensor,
    dlse: Tensor | None,
) -> Sequence[Any]:
    """The first five tensors' gradients, or None. `saved` is all the tensors, then the results."""
    given = (*saved, dout, None if dlse is None else dlse.contiguous())
    values = forms.of_values(given, forms.ORDINARY)
    form = values, options, backend, problem, forms.of_launch()
    if again := forms.known.get(form):
        return again(given)

    stored, results, dlse = layout.unflatten(saved), saved[-4:], given[-1]
    inputs = layout.canonical(stored, options)
    out, split_dout = (layout.split_heads(x, inputs, options.q_format) for x in (results[0], dout))
    whole, gradients = layout.allocate_gradients(stored, options, problem.needs_bias_grad)
    outputs = Outputs(out, *results[1:])
    repeat = run_backward(backend, problem, inputs, options, outputs, split_dout, dlse, gradients)
    if values and isinstance(repeat, Repeat):
        forms.remember(form, _repeater(repeat, given, tuple(whole)))
    return whole


def _repeater(repeat: Repeat, given: tuple[Any, ...], results: tuple[Any, ...]) -> Again:
    launch, frame = repeat.launch, _extension.part("Frame")((given, results), *repeat.tensors)
    allocators = [*map(_allocator, results)]

    def again(tensors: tuple[Any, ...]) -> tuple[Any, ...]:
        new_results = tuple([allocate and allocate() for allocate in allocators])
        launch(frame, (tensors, new_results))
        return new_results

    return again


def _allocator(like: Tensor | None) -> Callable[[], Tensor] | None:
    if like is None:
        return None
    empty = _extension.ALLOCATORS[like.device.type]
    return partial(empty, tuple(like.shape), like.stride(), like.dtype)
