"""The arguments of an op: every operand, every option, and a few of its own."""

from __future__ import annotations

import json
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

from te_attn._core.operands import TABLE, Operands
from te_attn._core.options import Options
from te_attn._torch.internals import constant_when_compiled

_OPTION_TYPES = {
    "str": "str",
    "str | None": "str?",
    "bool": "bool",
    "int": "int",
    "int | None": "SymInt?",
    "float": "float",
    "float | None": "float?",
    "tuple[int, int]": "int[]",
}


def _up_to(names: Sequence[str], last: str) -> Sequence[str]:
    return names[: names.index(last) + 1]


# Exported programs give these by position. Those added later follow the op's own, with defaults.
_FIRST_OPERANDS = _up_to(Operands._fields, "kv_offsets")
_FIRST_OPTIONS = _up_to(Options._fields, "backend")
# An op takes at most 64 arguments, so the later options share one, as JSON.
_LATER_OPTIONS = Options._fields[len(_FIRST_OPTIONS) :]
_TYPES = {
    **dict.fromkeys(TABLE, "Tensor?"),
    **{
        name: _OPTION_TYPES[Options.__annotations__[name].__forward_arg__]
        for name in _FIRST_OPTIONS
    },
    "later_options": "str?",
}


class Schema:
    def __init__(self, own: dict[str, str], results: Sequence[str], *later: str) -> None:
        """`own` gives the type of each of the op's own arguments. The `later` ones are tensors."""
        first = (*_FIRST_OPERANDS, *_FIRST_OPTIONS, *own)
        optional = (*later, "later_options", *Operands._fields[len(_FIRST_OPERANDS) :])
        self.names, own = (*first, *optional), own | dict.fromkeys(later, "Tensor?")
        types = _TYPES | own
        arguments = [f"{types[name]} {name}" + "=None" * (name in optional) for name in self.names]
        returned = ", ".join(f"Tensor {name}" for name in results)
        self.text = f"({', '.join(arguments)}) -> ({returned})"
        groups = (Operands._fields, (*_FIRST_OPTIONS, "later_options"), tuple(own))
        self._pickers = [itemgetter(*map(self.names.index, names)) for names in groups]
        self._order = [(*_TYPES, *own).index(name) for name in self.names]

    def write(self, operands: Operands, options: Options, *own: Any) -> list[Any]:
        later = _as_text(*[getattr(options, name) for name in _LATER_OPTIONS])
        values = (*operands, *[getattr(options, name) for name in _FIRST_OPTIONS], later, *own)
        return [values[place] for place in self._order]

    def read(self, arguments: Sequence[Any]) -> tuple[Operands, Options, Sequence[Any]]:
        """torch leaves out the last arguments if they have their defaults."""
        arguments = (*arguments, *[None] * (len(self.names) - len(arguments)))
        operands, (*first, later), own = (pick(arguments) for pick in self._pickers)
        options = Options(*first, **json.loads(later) if later else {})
        left, right = options.window
        return Operands._make(operands), options._replace(window=(left, right)), own


@constant_when_compiled
def _as_text(*values: Any) -> str | None:
    pairs = zip(_LATER_OPTIONS, values, strict=True)
    changed = {name: value for name, value in pairs if value != Options._field_defaults[name]}
    return json.dumps(changed) if changed else None
