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
        if is_dynamo_compiling() or not all(map(_is_key, arguments)):
            return check(*arguments)
        return cached(*arguments)

    return call


def _is_key(value: object) -> bool:
    """A tensor can change under one hash, and the cache takes (7.0, 0) for (7, 0)."""
    if isinstance(value, tuple):
        return all(type(item) in (int, str) for item in value)
    return value is None or type(value) in (bool, int, float, str)
