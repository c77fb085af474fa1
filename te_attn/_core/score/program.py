"""A score function as a list of steps.

With `f` such a function, a finished score is `f(softcap(scale * q.k)) + bias + alibi`, and masks
come after that. Positions count within the sequence, plus a shard's offsets.
"""

from __future__ import annotations

import json
from typing import NamedTuple

Scalar = bool | int | float

# What a step's value may be, in the order of promotion. Narrower tensors are widened when read.
TYPES = ("bool", "int32", "int64", "float32")
TYPE_OF_DTYPE = {
    "bool": "bool",
    **dict.fromkeys(("uint8", "int8", "int16", "int32"), "int32"),
    "int64": "int64",
    **dict.fromkeys(("float16", "bfloat16", "float32", "float64"), "float32"),
}
POSITIONS = ("batch", "head", "q_index", "kv_index")

# The room in a kernel's arguments.
MAX_CAPTURED, MAX_CAPTURED_RANK, MAX_CONSTANTS = 8, 4, 32


class Step(NamedTuple):
    """One value. `operation` is a key of `OPERATIONS`, or else:

    - "score", or one of `POSITIONS`: an argument.
    - "gradient": that of the function's result, for `Program.gradient` to read.
    - "constant": entry `slot` of the constants.
    - "load": an element of captured tensor `slot`, with an operand for each axis. A negative index
      counts from the end, and one that is still outside reads the nearest element.
    """

    operation: str
    type: str
    operands: tuple[int, ...] = ()  # earlier steps
    slot: int = 0


class Captured(NamedTuple):
    """What a program knows of a tensor that it reads. Sizes and strides come at run time."""

    dtype: str  # a key of TYPE_OF_DTYPE
    rank: int


class Program(NamedTuple):
    """All that a compiled kernel depends on."""

    steps: tuple[Step, ...]
    captured: tuple[Captured, ...]
    result: int  # a float32 step
    gradient: int | None = None  # the step that gives the score's gradient, in place of calculus


class ScoreFunction(NamedTuple):
    """A program with its constants. It is hashable, and holds no tensor."""

    program: Program
    constants: tuple[Scalar, ...]

    def to_text(self) -> str:
        return json.dumps(self, separators=(",", ":"))

    @staticmethod
    def from_text(text: str) -> ScoreFunction:
        (steps, captured, result, gradient), constants = json.loads(text)
        program = Program(
            tuple(Step(name, kind, tuple(operands), slot) for name, kind, operands, slot in steps),
            tuple(Captured(*each) for each in captured),
            result,
            gradient,
        )
        return ScoreFunction(program, tuple(constants))


def needed_by(steps: tuple[Step, ...] | list[Step], *results: int) -> list[int]:
    """These steps and all that they read, in order."""
    needed = set(results)
    for index in reversed(range(len(steps))):
        if index in needed:
            needed.update(steps[index].operands)
    return sorted(needed)
