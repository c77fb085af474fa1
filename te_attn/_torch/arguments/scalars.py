"""Checks of single values. Each error names the argument, what came and what was expected."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def choice(name: str, value: object, allowed: Sequence[str]) -> str:
    """One of some names, in any letter case."""
    if isinstance(value, str) and value.lower() in allowed:
        return value.lower()
    kind = ValueError if isinstance(value, str) else TypeError
    raise kind(f"{name} is {value!r}; expected one of {', '.join(allowed)}")


def flag(name: str, value: object) -> bool:
    """Text is refused, as "false" would be true."""
    if isinstance(value, str):
        raise TypeError(f"{name} is {value!r}; expected True or False")
    return bool(value)


def integer(name: str, value: Any, minimum: int) -> int:
    if isinstance(value, bool) or (isinstance(value, Tensor) and value.dtype == torch.bool):
        raise TypeError(f"{name} is {value!r}; expected an integer")
    if not isinstance(value, (int, torch.SymInt)):
        try:
            value = operator.index(value)
        except TypeError:
            raise TypeError(f"{name} is {value!r}; expected an integer") from None
    if is_known(value < minimum):
        raise ValueError(f"{name} is {value}; expected at least {minimum}")
    return value


def is_known(condition: Any) -> bool:
    """False if the condition depends on a tensor's values, which a traced graph cannot read."""
    if not torch.compiler.is_compiling() and isinstance(condition, bool):
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # slow to import

    return guard_or_false(condition)


def is_symbolic(number: Any) -> bool:
    """Whether a traced graph takes it as an input. torch.compile shows it as a plain number."""
    if not torch.compiler.is_compiling():
        return isinstance(number, (torch.SymInt, torch.SymFloat))
    from torch.fx.experimental.symbolic_shapes import has_static_value  # slow to import

    return not has_static_value(number)


def real(name: str, value: Any, low: float, high: float, expected: str) -> float:
    """A number in [low, high). A bool is refused, as a sign of arguments out of order."""
    if isinstance(value, bool) or not isinstance(value, (float, int, numbers.Real)):
        raise TypeError(f"{name} is {value!r}; expected {expected}")
    if not low <= float(value) < high:
        raise ValueError(f"{name} is {value}; expected {expected}")
    return float(value)


def tensor(name: str, value: object, device: torch.device | None = None) -> Tensor:
    """A dense tensor, on the queries' device if that is given."""
    if not isinstance(value, Tensor):
        came = "None" if value is None else f"of type {type(value).__name__}"
        raise TypeError(f"{name} is {came}; expected a tensor")
    if value.is_nested or value.layout != torch.strided:
        raise TypeError(f"{name} is a nested or sparse tensor; expected a dense one")
    if device is not None and value.device != device:
        raise ValueError(f"{name} is on {value.device}; expected the queries' device, {device}")
    return value
