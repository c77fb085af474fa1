"""The contexts that permit 8-bit products: te_attn's and Transformer Engine's."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.compiler import is_dynamo_compiling

from te_attn._torch.internals import in_backward
from te_attn._torch.selection.record import Record


class _State(threading.local):
    """Not a ContextVar, which torch.compile cannot guard on."""

    def __init__(self) -> None:
        self.permits: bool | None = None  # None outside any `autocast`


_state = _State()


@contextmanager
def autocast(enabled: bool = True, recipe: Any = None) -> Iterator[None]:
    """Permit this thread's attention calls to multiply in 8 bits, as `fp8=True` does for one.

    Args:
        enabled: False lifts an enclosing `autocast`, Transformer Engine's included.
        recipe: One of Transformer Engine's, or any object with `fp8_dpa` or `fp8_mha`. If one is
            given, one of those two must be true. Scales always come from the current tensors.
    """
    if not isinstance(enabled, int):
        raise TypeError(f"enabled is {enabled!r}; expected True or False")
    if recipe is not None and not hasattr(recipe, "fp8_dpa") and not hasattr(recipe, "fp8_mha"):
        raise TypeError(f"recipe is {recipe!r}; expected None, or one with fp8_dpa or fp8_mha")
    outer = _state.permits
    _state.permits = bool(enabled) and (recipe is None or _covers_attention(recipe))
    try:
        yield
    finally:
        _state.permits = outer


def permits_fp8(record: Record | None = None) -> bool:
    """Whether a context does. A module's rerun for a checkpoint does as its first run did."""
    permits = _state.permits
    if permits is None and "transformer_engine.pytorch.quantization" in sys.modules:
        manager = sys.modules["transformer_engine.pytorch.quantization"].FP8GlobalStateManager
        permits = _covers_attention(manager.get_fp8_recipe()) if manager.is_fp8_enabled() else None
    if record is not None and not is_dynamo_compiling():
        if permits is None and record.was_in_autocast and in_backward():
            return True
        record.was_in_autocast = bool(permits)
    return bool(permits)


def _covers_attention(recipe: Any) -> bool:
    return bool(getattr(recipe, "fp8_dpa", False) or getattr(recipe, "fp8_mha", False))
