"""The arguments of an op: every operand, every option, and a few of its own."""

from __future__ import annotations

from collections.abc import Sequence
from operator import itemgetter
from typing import Any

from te_attn._core.operands import TABLE, Operands
from te_attn._core.options import Options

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
_TYPES = dict.fromkeys(TABLE, "Tensor?") | {
    name: _OPTION_TYPES[hint.__forward_arg__] for name, hint in Options.__annotations__.items()
}
_DEFAULTS = Operands._field_defaults | Options._field_defaults


def _up_to(names: Sequence[str], last: str) -> Sequence[str]:
    return names[: names.index(last) + 1]


# Exported programs give these by position. Those added later follow the op's own, with defaults.
_FIRST = (*_up_to(Operands._fields, "kv_offsets"), *_up_to(Options._fields, "backend"))
_LATER = tuple(name for name in _TYPES if name not in _FIRST)


class Schema:
    def __init__(self, own: dict[str, str], results: Sequence[str], *later: str) -> None:
        """`own` gives the type of each of the op's own arguments. The `later` ones are tensors."""
        first = (*_FIRST, *own)
        self.names, own = (*first, *later, *_LATER), own | dict.fromkeys(later, "Tensor?")
        types = _TYPES | own
        required = [f"{types[name]} {name}" for name in first]
        optional = [f"{types[name]} {name}={_DEFAULTS.get(name)!r}" for name in (*later, *_LATER)]
        returned = ", ".join(f"Tensor {name}" for name in results)
        self.text = f"({', '.join(required + optional)}) -> ({returned})"
        self._defaults = tuple(_DEFAULTS.get(name) for name in self.names)
        groups = (Operands._fields, Options._fields, tuple(own))
        self._pickers = [itemgetter(*map(self.names.index, names)) for names in groups]
        self._order = [(*_TYPES, *own).index(name) for name in self.names]

    def write(self, operands: Operands, options: Options, *own: Any) -> list[Any]:
        values = (*operands, *options, *own)
        return [values[place] for place in self._order]

    def read(self, arguments: Sequence[Any]) -> tuple[Operands, Options, Sequence[Any]]:
        """torch leaves out the last arguments if they have their defaults."""
        arguments = (*arguments, *self._defaults[len(arguments) :])
        operands, values, own = (pick(arguments) for pick in self._pickers)
        options = Options._make(values)
        left, right = options.window
        return Operands._make(operands), options._replace(window=(left, right)), own
