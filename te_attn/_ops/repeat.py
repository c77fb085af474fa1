"""Runs a call on tensors as the caller holds them, and repeats known calls at little cost.

Most calls have the form of an earlier one: the same options and settings, and tensors with the
same shapes, strides and alignment. Their views, problem and kernel arguments are then the same
too. So where a backend has offered a `Repeat`, it is launched with only the new addresses.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from te_attn import _extension
from te_attn._backends.base import Inputs, Outputs, Repeat
from te_attn._backends.flash import read_variables
from te_attn._ops import layout
from te_attn._ops.execute import run_backward, run_forward
from te_attn._options import Options
from te_attn._problem import Problem
from te_attn._selection import Selection, choose, current_settings

MAX_REMEMBERED = 1024

Results = tuple[Tensor, Tensor, Any, Any]  # as Outputs, but with the heads of `out` merged


class _Known(NamedTuple):
    launch: Any  # Repeat.launch
    frame: Any  # _C.Frame
    allocators: list[Callable[[], Tensor | None]]  # one for each result
    selection: Any


_known: dict[Hashable, _Known] = {}


def forward(
    stored: Inputs,
    tensors: tuple[Any, ...],
    options: Options,
    needs_grad: bool,
    needs_bias_grad: bool,
) -> tuple[Results, Selection]:
    """`tensors` is `stored`, flattened."""
    settings, device = current_settings(options.backend), stored.q.device
    is_deterministic = torch.are_deterministic_algorithms_enabled()
    form = _form(tensors, device, options, settings, needs_grad, needs_bias_grad, is_deterministic)
    known = _known.get(form)
    # Tuning, a failed plan or a new backend may have changed the choice.
    if known and choose(known.selection.problem, device, settings) is known.selection:
        results: Any = tuple([allocate() for allocate in known.allocators])
        known.launch(known.frame, (tensors, results))
        return results, known.selection

    inputs = layout.canonical(stored, options)
    merged, outputs = layout.allocate_outputs(inputs, options)
    results = (merged, *outputs[1:])
    selection, repeat = run_forward(inputs, options, outputs, needs_grad, needs_bias_grad)
    _remember(form, repeat, (tensors, results), selection)
    return results, selection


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
    form = _form(given, dout.device, options, backend, problem)
    if known := _known.get(form):
        whole: Any = tuple([allocate() for allocate in known.allocators])
        known.launch(known.frame, (given, whole))
        return whole

    stored, results, dlse = layout.unflatten(saved), saved[-4:], given[-1]
    inputs = layout.canonical(stored, options)
    out, split_dout = (layout.split_heads(x, inputs, options.q_format) for x in (results[0], dout))
    whole, gradients = layout.allocate_gradients(stored, options, problem.needs_bias_grad)
    outputs = Outputs(out, *results[1:])
    repeat = run_backward(backend, problem, inputs, options, outputs, split_dout, dlse, gradients)
    _remember(form, repeat, (given, tuple(whole)), None)
    return whole


def forget() -> None:
    _known.clear()


def _form(tensors: Sequence[Any], device: torch.device, *rest: Hashable) -> Hashable:
    return (
        *[t if t is None else (t.shape, t.stride(), t.dtype, t.data_ptr() & 15) for t in tensors],
        device,
        torch._C._cuda_getDevice() if tensors[0].is_cuda else None,
        read_variables(),
        rest,
    )


def _allocator(like: Tensor | None) -> Callable[[], Tensor | None]:
    if like is None:
        return type(None)
    empty = _extension.ALLOCATORS[like.device.type]
    return partial(empty, tuple(like.shape), like.stride(), like.dtype)


def _remember(form: Hashable, repeat: object, holders: tuple[Any, ...], selection: Any) -> None:
    if not isinstance(repeat, Repeat):
        return
    if len(_known) >= MAX_REMEMBERED:
        forget()
    frame = _extension.part("Frame")(holders, *repeat.tensors)
    _known[form] = _Known(repeat.launch, frame, [*map(_allocator, holders[-1])], selection)
