"""A progress bar on standard error."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

_WIDTH = 24
T = TypeVar("T")


class Progress:
    """Redraws one line on a terminal. In a log, writes a line for each finished step."""

    def __init__(self) -> None:
        self._done, self._total = 0, 1
        self._start = time.monotonic()

    def over(self, steps: Iterable[T], total: int) -> Iterator[T]:
        self._total = total
        for step in steps:
            yield step
            self._done += 1
            if not sys.stderr.isatty():
                print(self._bar(), file=sys.stderr, flush=True)
        if sys.stderr.isatty():
            print("\r\033[K", end="", file=sys.stderr, flush=True)

    def show(self, activity: str) -> None:
        if sys.stderr.isatty():
            print(f"\r\033[K{self._bar()} {activity}", end="", file=sys.stderr, flush=True)

    def _bar(self) -> str:
        filled = "#" * (_WIDTH * self._done // self._total)
        elapsed = time.monotonic() - self._start
        return f"[{filled:.<{_WIDTH}}] {self._done}/{self._total} {elapsed:.0f}s"
