"""What each step of a program depends on."""

from __future__ import annotations

from collections import Counter

from te_attn._core.score.operations import OPERATIONS
from te_attn._core.score.program import Program, needed_by

Terms = dict[int, int]  # a sum of steps, each with a coefficient

_VARYING = ("score", "gradient", "q_index", "kv_index")  # within a tile
_SIGNS = {"add": (1, 1), "sub": (1, -1), "neg": (-1,)}


class Analysis:
    def __init__(self, program: Program) -> None:
        self.steps = program.steps
        # By step: which of `_VARYING` it reads. "distance" stands for q_index - kv_index.
        self.reads: list[frozenset[str]] = []
        # The integer sums that hold the two positions only as a multiple of their distance: that
        # multiple, and the other terms.
        self.on_diagonal: dict[int, tuple[int, Terms]] = {}
        self._sums: list[Terms] = []
        for index in range(len(self.steps)):
            self._sums.append(self._as_sum(index))
            self.reads.append(self._reads(index))
        # A last bit's difference in these could change an index, a branch or a rounded number.
        jumps = [index for index in range(len(self.steps)) if self._jumps(index)]
        self.exact = set(needed_by(self.steps, *jumps))

    def _as_sum(self, index: int) -> Terms:
        name, kind, operands, _ = self.steps[index]
        if name == "to_int64" and self.steps[operands[0]].operation in ("q_index", "kv_index"):
            return {operands[0]: 1}
        if name not in _SIGNS or kind == "float32":
            return {index: 1}
        terms: Counter[int] = Counter()
        for sign, operand in zip(_SIGNS[name], operands, strict=True):
            terms.update({term: sign * count for term, count in self._sums[operand].items()})
        return terms

    def _reads(self, index: int) -> frozenset[str]:
        name, _, operands, _ = self.steps[index]
        if name in _VARYING:
            return frozenset([name])
        terms = dict(self._sums[index])
        positions = {self.steps[term].operation: term for term in terms}
        of_query, of_key = (terms.pop(positions.get(side, -1), 0) for side in _VARYING[2:])
        if of_query and of_query == -of_key:
            self.on_diagonal[index] = of_query, terms
            return frozenset(["distance"]).union(*[self.reads[term] for term in terms])
        return frozenset().union(*[self.reads[operand] for operand in operands])

    def _jumps(self, index: int) -> bool:
        name, kind, _, _ = self.steps[index]
        return kind != "float32" or (name in OPERATIONS and OPERATIONS[name].jumps)
