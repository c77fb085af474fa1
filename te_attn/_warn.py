"""Warnings that point at the user's own code."""

from __future__ import annotations

import inspect
import warnings


def warn(message: str) -> None:
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("te_attn", "torch"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


# What torch.compiler.assume_constant_result does, without the second that it spends on imports.
# The compiler then warns while it traces, where it would otherwise break the graph.
warn._dynamo_marked_constant = True  # type: ignore[attr-defined]
