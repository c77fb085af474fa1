"""Lets a check of plain values run once for each value, to save host time."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar

from torch.compiler import is_dynamo_compiling

T = TypeVar("T")


def remembered(check: Callable[..., T]) -> Callable[..., T]:
    cached = lru_cache(maxsize=256, typed=True)(check)

    def call(*arguments: Any) -> T:
        if not is_dynamo_compiling():
            try:
                return cached(*arguments)
            except TypeError:  # a list or a symbolic size is no key; a wrong type fails again below
                pass
        return check(*arguments)

    return call
