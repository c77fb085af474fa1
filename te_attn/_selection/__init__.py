"""Chooses a backend for each call."""

from te_attn._selection.cache import choose, choose_again, reset, revise
from te_attn._selection.selector import NoBackendError, Selection, select
from te_attn._selection.settings import Settings, current_settings, use_backend

__all__ = [
    "NoBackendError",
    "Selection",
    "Settings",
    "choose",
    "choose_again",
    "current_settings",
    "reset",
    "revise",
    "select",
    "use_backend",
]
