"""The registry of backends."""

from __future__ import annotations

from te_attn._backends.base import Backend
from te_attn._backends.flash import FlashBackend
from te_attn._backends.fused import FusedBackend
from te_attn._backends.unfused import UnfusedBackend

_BUILT_IN: list[Backend] = [
    FlashBackend(),
    FusedBackend(),
    UnfusedBackend(),
]

BACKENDS: dict[str, Backend] = {backend.name: backend for backend in _BUILT_IN}
