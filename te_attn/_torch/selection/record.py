"""Where a module's latest selection is kept."""

from __future__ import annotations

import uuid
from collections.abc import Sequence
from dataclasses import replace
from weakref import WeakValueDictionary

import torch

from te_attn._core.selection.selector import Selection
from te_attn._torch.internals import without_fake_tensors
from te_attn._torch.warn import warn

_records: WeakValueDictionary[int, Record] = WeakValueDictionary()


class Record:
    """A compiled graph cannot hold this object, so it hands `key` to the op, which looks it up.

    The key is a tensor because a graph is specialised on integers: each layer would compile anew.
    """

    def __init__(self) -> None:
        self.selection: Selection | None = None
        self.key_length: int | None = None  # of the call, if its plan serves several
        self.was_in_autocast = False
        self.warnings: set[str] = set()
        number = uuid.uuid4().int >> 65
        with without_fake_tensors(), torch.inference_mode(False):
            self.key = torch.tensor([number], device="cpu")
        _records[number] = self

    @property
    def latest(self) -> Selection | None:
        if self.selection is None or self.key_length is None:
            return self.selection
        problem = self.selection.problem
        shape = problem.bias_shape
        if shape and shape[3] != 1:
            shape = (*shape[:3], self.key_length)
        problem = replace(problem, seq_kv=self.key_length, bias_shape=shape)
        return replace(self.selection, problem=problem)

    @latest.setter
    def latest(self, selection: Selection | None) -> None:
        self.selection, self.key_length = selection, None

    def __reduce__(self) -> tuple[type[Record], tuple[()]]:
        return Record, ()  # a copy of a module has a history of its own


def find_record(key: torch.Tensor | None) -> Record | None:
    return None if key is None else _records.get(int(key))


def warn_once(messages: Sequence[str], record: Record | None) -> None:
    """Once for a module. The function leaves it to Python's filters."""
    for message in messages:
        if record is None or torch.compiler.is_compiling():
            warn(message)
        elif message not in record.warnings:
            warn(message)
            record.warnings.add(message)
