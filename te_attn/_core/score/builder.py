"""Records a score function step by step, for a framework's tracer."""

from __future__ import annotations

from collections.abc import Sequence

from te_attn._core.score.operations import OPERATIONS
from te_attn._core.score.program import (
    POSITIONS,
    TYPE_OF_DTYPE,
    TYPES,
    Captured,
    Program,
    Scalar,
    ScoreFunction,
    Step,
    needed_by,
)

Value = int  # the number of a step


class Builder:
    """Works out each value's type as torch would, and inserts the casts."""

    def __init__(self) -> None:
        self._steps: list[Step] = []
        self._known: dict[Step, Value] = {}
        self._constants: list[Scalar] = []
        self._captured: list[Captured] = []
        self.score = self._add(Step("score", "float32"))
        self.positions = tuple(self._add(Step(name, "int32")) for name in POSITIONS)
        self.gradient = self._add(Step("gradient", "float32"))

    def type_of(self, value: Value) -> str:
        return self._steps[value].type

    def constant(self, number: Scalar) -> Value:
        """Equal constants stay apart, so that the program does not depend on their values."""
        if isinstance(number, bool | float):
            kind = "bool" if isinstance(number, bool) else "float32"
        else:
            kind = "int32" if -(2**31) <= number < 2**31 else "int64"
        self._constants.append(number)
        return self._add(Step("constant", kind, slot=len(self._constants) - 1))

    def capture(self, dtype: str, rank: int) -> int:
        """Gives a tensor the next slot."""
        if dtype not in TYPE_OF_DTYPE:
            raise TypeError(f"a score function cannot read a tensor of {dtype}")
        self._captured.append(Captured(dtype, rank))
        return len(self._captured) - 1

    def load(self, slot: int, indices: Sequence[Value]) -> Value:
        dtype, rank = self._captured[slot]
        types = [self.type_of(index) for index in indices]
        if len(types) != rank or {"bool", "float32"} & set(types):
            raise TypeError(f"a tensor with {rank} axes takes as many integer indices, not {types}")
        return self._add(Step("load", TYPE_OF_DTYPE[dtype], tuple(indices), slot))

    def cast(self, value: Value, kind: str) -> Value:
        """To one of `TYPES`."""
        if self.type_of(value) == kind:
            return value
        return self._add(Step(f"to_{kind}", kind, (value,)))

    def apply(self, name: str, *operands: Value) -> Value:
        """`name` is a key of `OPERATIONS`."""
        operation = OPERATIONS[name]
        if len(operands) != operation.arity:
            raise TypeError(f"{name} takes {operation.arity} operands, not {len(operands)}")
        if name == f"to_{operation.gives}":
            return self.cast(operands[0], operation.gives)
        conditions = [self.cast(operands[0], "bool")] if name == "where" else []
        operands = operands[len(conditions) :]
        kind = self._promoted(name, operands)
        promoted = (*conditions, *[self.cast(operand, kind) for operand in operands])
        return self._add(Step(name, operation.gives or kind, promoted))

    def finish(self, result: Value, gradient: Value | None = None) -> ScoreFunction:
        """Drops the steps that nothing reads. Constants and tensors keep their slots."""
        ends = [self.cast(end, "float32") for end in (result, gradient) if end is not None]
        numbers = {old: new for new, old in enumerate(needed_by(self._steps, *ends))}
        steps = tuple(
            Step(name, kind, tuple([numbers[operand] for operand in operands]), slot)
            for name, kind, operands, slot in map(self._steps.__getitem__, numbers)
        )
        program = Program(steps, tuple(self._captured), *[numbers[end] for end in ends])
        return ScoreFunction(program, tuple(self._constants))

    def _promoted(self, name: str, operands: Sequence[Value]) -> str:
        takes = OPERATIONS[name].takes
        if takes in TYPES:
            return takes
        widest = max(map(self.type_of, operands), key=TYPES.index)
        if takes == "bits" and widest == "float32":
            raise TypeError(f"{name} takes integers and booleans, not floats")
        return "int32" if takes == "number" and widest == "bool" else widest

    def _add(self, step: Step) -> Value:
        value = self._known.setdefault(step, len(self._steps))
        if value == len(self._steps):
            self._steps.append(step)
        return value
