"""Reads environment variables fast enough to do so on every call."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable


def reader(names: Iterable[str]) -> Callable[[], tuple[str | bytes | None, ...]]:
    """A function that gives the variables' present values, perhaps undecoded."""
    texts = tuple(names)
    encoded = tuple(map(os.environ.encodekey, texts))

    def read() -> tuple[str | bytes | None, ...]:
        # os.environ.get costs a microsecond a variable; the dictionary behind it, almost nothing.
        raw = getattr(os.environ, "_data", None)
        return tuple(map(os.environ.get, texts) if raw is None else map(raw.get, encoded))

    return read
