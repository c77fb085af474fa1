"""Single values, in the spellings that the libraries we stand in for accept."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def number(name: str, value: Any) -> Any:
    """The value in a tensor of one element, or anything else as it is."""
    if not isinstance(value, Tensor) or value.numel() != 1:
        return value
    if value.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} requires a gradient, which it cannot get; expected a constant")
    return value.item()


def flag(name: str, value: Any) -> bool:
    """A float or a pair in a flag's place means that the arguments are out of order."""
    if isinstance(value, (float, tuple, list, str)):
        raise TypeError(f"{name} is {value!r}; expected True or False")
    return bool(value)
