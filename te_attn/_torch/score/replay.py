"""Turns a `Tape`'s entries into a typed program. torch.compile takes the results for constants.

An entry is a name and then, for:

- an argument of the function: nothing.
- "constant": the number and the name of its type, as 1, 1.0 and True are one key.
- "load": a slot, and the entries that are its indices.
- "aten", for a function that flash lacks: its name, its operands and its other arguments, both as
  pairs of a place or keyword and an entry or value.
- one of `OPERATIONS`: the entries that are its operands.
"""

from __future__ import annotations

import json
from functools import lru_cache
from typing import Any

import torch

from te_attn._core.score import builder
from te_attn._core.score.program import POSITIONS, TYPE_OF_DTYPE, Step
from te_attn._torch.internals import constant_when_compiled
from te_attn._torch.score.evaluate import call_aten

Entries = tuple[tuple[Any, ...], ...]
Tensors = tuple[tuple[torch.dtype, int], ...]  # each one's dtype and rank

_ON_BOOLEANS = {"add": "or", "maximum": "or", "mul": "and", "minimum": "and"}


@constant_when_compiled
def as_text(entries: Entries, tensors: Tensors, *results: int) -> str:
    """`results` is the function's, and perhaps the gradient of its score."""
    return _as_text(entries, tensors, results)


@lru_cache(maxsize=256)
def _as_text(entries: Entries, tensors: Tensors, results: tuple[int, ...]) -> str:
    program = _Program(entries, tensors)
    if program.type_of(program.values[results[0]]) == "bool":
        raise TypeError(
            "the score function returns a boolean; expected a score. To hide scores, return "
            "torch.where(is_visible, score, -math.inf), or give a BlockMask to prepare_mask"
        )
    return program.finish(*[program.values[result] for result in results]).to_text()


@constant_when_compiled
def type_of(entries: Entries, tensors: Tensors, entry: int) -> str:
    return _type_of(entries[: entry + 1], tensors)


@lru_cache(maxsize=256)
def _type_of(entries: Entries, tensors: Tensors) -> str:
    program = _Program(entries, tensors)
    return program.type_of(program.values[-1])


def not_elementwise(name: str) -> str:
    return (
        f"the score function calls {name}; expected functions that take one number from each "
        "operand, draw no random numbers, and change nothing in place"
    )


class _Program(builder.Builder):
    def __init__(self, entries: Entries, tensors: Tensors) -> None:
        super().__init__()
        self._arguments = dict(zip(POSITIONS, self.positions, strict=True))
        self._arguments.update(score=self.score, gradient=self.gradient)
        for dtype, rank in tensors:
            self.capture(_name(dtype), rank)
        self.values: list[builder.Value] = []
        for name, *rest in entries:
            self.values.append(self._replay(name, rest))

    def _replay(self, name: str, rest: list[Any]) -> builder.Value:
        if name in self._arguments:
            return self._arguments[name]
        if name == "constant":
            return self.constant(rest[0])
        if name == "load":
            return self.load(rest[0], [self.values[index] for index in rest[1:]])
        if name == "aten":
            return self._aten(*rest)
        operands = [self.values[operand] for operand in rest]
        if name in _ON_BOOLEANS and {*map(self.type_of, operands)} == {"bool"}:
            name = f"logical_{_ON_BOOLEANS[name]}"
        return self.apply(name, *operands)

    def _aten(self, name: str, operands: Any, settings: Any) -> builder.Value:
        packet = getattr(torch.ops.aten, name, None)
        overloads = [getattr(packet, each) for each in packet.overloads()] if packet else []
        if name.endswith("_") or not any(torch.Tag.pointwise in each.tags for each in overloads):
            raise TypeError(not_elementwise(name))
        operation = f"aten.{name} {json.dumps([[key for key, _ in operands], settings])}"
        values = tuple(self.values[entry] for _, entry in operands)
        types = [getattr(torch, self.type_of(value)) for value in values]
        result = call_aten(operation, *[torch.ones((), dtype=each, device="cpu") for each in types])
        return self._add(Step(operation, TYPE_OF_DTYPE[_name(result.dtype)], values))


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
