"""Warnings that point at the user's own code."""

from __future__ import annotations

import inspect
import warnings

from te_attn._torch.internals import constant_when_compiled


@constant_when_compiled  # the compiler then warns while it traces, and the graph stays whole
def warn(message: str) -> None:
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("te_attn", "torch"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
