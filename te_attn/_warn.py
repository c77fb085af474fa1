"""Warnings that point at the user's own code."""

from __future__ import annotations

import inspect
import warnings
from typing import TypeVar

T = TypeVar("T")


def constant_when_compiled(function: T) -> T:
    """`torch.compiler.assume_constant_result`, without the second that it spends on imports."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant_when_compiled  # the compiler then warns while it traces, and the graph stays whole
def warn(message: str) -> None:
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("te_attn", "torch"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
