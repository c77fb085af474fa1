"""Runs a score function's program in torch's operations, on tensors that broadcast together."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from te_attn._core.score.program import ScoreFunction, Step, needed_by

# Gives the elements of the tensor in a slot, in its own dtype. The indices are in range.
Load = Callable[[int, Sequence[Tensor]], Tensor]

_DIVISIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "floor_divide": partial(torch.div, rounding_mode="floor"),
    "trunc_divide": partial(torch.div, rounding_mode="trunc"),
    "remainder": torch.remainder,
    "fmod": torch.fmod,
}


def evaluate(
    function: ScoreFunction,
    result: int,
    arguments: Mapping[str, Tensor],
    captured: Sequence[Tensor],
    load: Load,
) -> Tensor:
    """The value of step `result`. Captured tensors have four axes, and floats the score's dtype."""
    score, steps = arguments["score"], function.program.steps
    order = needed_by(steps, result)
    last_reader = {operand: index for index in order for operand in steps[index].operands}
    values: dict[int, Tensor] = {}
    for index in order:
        step = steps[index]
        dtype = score.dtype if step.type == "float32" else getattr(torch, step.type)
        operands = [values[operand] for operand in step.operands]
        if step.operation in arguments:
            value = arguments[step.operation]
        elif step.operation == "constant":
            number = function.constants[step.slot]
            wide = torch.float64 if step.type == "float32" else dtype  # so that 1e39 becomes inf
            value = torch.full((), number, dtype=wide, device=score.device)
        elif step.operation == "load":
            value = load(step.slot, _in_range(operands, captured[step.slot]))
        else:
            value = _apply(step, operands)
        values[index] = value.to(dtype)
        for operand in {each for each in step.operands if last_reader[each] == index}:
            del values[operand]
    return values[result]


def _in_range(indices: Sequence[Tensor], tensor: Tensor) -> list[Tensor]:
    """One for each of the four axes, with at least one axis itself, lest it be read on the host."""
    first = tensor.new_zeros(1, dtype=torch.int64)
    pairs = zip([*[first] * (4 - len(indices)), *indices], tensor.shape, strict=True)
    return [(index.long() + (index < 0) * size + first).clamp(0, size - 1) for index, size in pairs]


def _apply(step: Step, operands: Sequence[Tensor]) -> Tensor:
    name = step.operation
    if name in ("to_float16", "to_bfloat16"):  # the gradient is not rounded
        exact = operands[0].detach()
        rounded = exact.to(getattr(torch, name.removeprefix("to_"))).to(exact.dtype)
        return torch.where(rounded.isfinite(), operands[0] - exact + rounded, rounded)
    if name.startswith("to_"):
        return operands[0]
    if name in _DIVISIONS:
        dividend, divisor = operands
        if step.type != "float32":  # torch would raise, or trap, for a score that is hidden
            dividend, divisor = dividend.long(), divisor.long() + (divisor == 0)
        return _DIVISIONS[name](dividend, divisor)
    return (
        call_aten(name, *operands) if name.startswith("aten.") else getattr(torch, name)(*operands)
    )


def call_aten(operation: str, *operands: Tensor) -> Tensor:
    """`operation` is "aten.name [the operands' places or keywords, the other arguments]"."""
    name, _, text = operation.removeprefix("aten.").partition(" ")
    keys, settings = json.loads(text)
    given = dict(settings) | dict(zip(keys, operands, strict=True))
    positional = [given.pop(place) for place in range(sum(isinstance(key, int) for key in given))]
    return getattr(torch.ops.aten, name)(*positional, **given)
