"""Where a module's latest selection is kept."""

from __future__ import annotations

import uuid
from weakref import WeakValueDictionary

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily

from te_attn._selection.selector import Selection

_records: WeakValueDictionary[int, Record] = WeakValueDictionary()


class Record:
    """A compiled graph cannot hold this object, so it hands `key` to the op, which looks it up.

    The key is a tensor because a graph is specialised on integers: each layer would compile anew.
    """

    def __init__(self) -> None:
        self.latest: Selection | None = None
        self.warnings: set[str] = set()
        number = uuid.uuid4().int >> 65
        with unset_fake_temporarily(), torch.inference_mode(False):
            self.key = torch.tensor([number], device="cpu")
        _records[number] = self

    def __reduce__(self) -> tuple[type[Record], tuple[()]]:
        return Record, ()  # a copy of a module has a history of its own


def find_record(key: torch.Tensor | None) -> Record | None:
    return None if key is None else _records.get(int(key))
