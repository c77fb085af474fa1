"""What the environment and `use_backend` ask for."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from te_attn._core.rules import BACKENDS

SWITCHES = {"flash": "NVTE_FLASH_ATTN", "fused": "NVTE_FUSED_ATTN", "unfused": "NVTE_UNFUSED_ATTN"}
_DEFAULTS = dict.fromkeys(SWITCHES.values(), 1) | {
    "NVTE_ALLOW_NONDETERMINISTIC_ALGO": 1,
    "NVTE_DEBUG": 0,
    "NVTE_DEBUG_LEVEL": 0,
    "TE_ATTN_CHECK": 0,
    "TE_ATTN_AUTOTUNE": 0,
    "TE_ATTN_PRECISE": 0,
    "TE_ATTN_BATCH_INVARIANT": 0,
}

override: ContextVar[str | None] = ContextVar("te_attn_backend", default=None)
# `use_backend` also enters each of these, for a framework whose caches must know of it.
followers: list[Callable[[str | None], AbstractContextManager[object]]] = []


class Settings(NamedTuple):
    """Everything outside the problem and the device that bears on a call."""

    forced: str | None = None
    disabled: frozenset[str] = frozenset()
    failures: tuple[tuple[str, str], ...] = ()  # backends that failed to plan this problem, and why
    tuned: tuple[tuple[str, float | None], ...] = ()  # each backend's time on such a problem here
    deterministic: bool = False
    precise: bool = False
    batch_invariant: bool = False
    autotune: bool = False
    check_values: bool = False
    verbosity: int = 0


def read_settings(forced: str | None) -> Settings:
    """What the environment asks for at this moment."""
    number = {name: _integer(name) for name in _DEFAULTS}
    return Settings(
        forced=forced,
        disabled=frozenset(name for name, variable in SWITCHES.items() if not number[variable]),
        deterministic=not number["NVTE_ALLOW_NONDETERMINISTIC_ALGO"],
        precise=bool(number["TE_ATTN_PRECISE"]),
        batch_invariant=bool(number["TE_ATTN_BATCH_INVARIANT"]),
        autotune=bool(number["TE_ATTN_AUTOTUNE"]),
        check_values=bool(number["TE_ATTN_CHECK"]),
        verbosity=number["NVTE_DEBUG"] * number["NVTE_DEBUG_LEVEL"],
    )


def _integer(name: str) -> int:
    if not (value := os.environ.get(name)):
        return _DEFAULTS[name]
    try:
        return int(value)
    except ValueError:
        raise ValueError(f"{name} is {value!r}; expected an integer such as 0 or 1") from None


def backend_name(argument: str, name: object) -> str | None:
    """The registry's spelling of a name. None and "auto" leave the choice to the selector."""
    if name is None:
        return None
    if isinstance(name, str) and name.lower() in BACKENDS:
        return name.lower()
    if isinstance(name, str) and name.lower() == "auto":
        return None
    kind = ValueError if isinstance(name, str) else TypeError
    raise kind(f"{argument} is {name!r}; expected 'auto' or one of {sorted(BACKENDS)}")


@contextmanager
def use_backend(name: str | None) -> Iterator[None]:
    """Run this thread's attention calls on one backend: "flash", "fused" or "unfused".

    It overrides `backend=` and the environment. A backend that cannot run a call raises
    `NoBackendError`; it never falls back. None or "auto" lifts an enclosing `use_backend`.
    """
    token = override.set(backend_name("use_backend's name", name))
    try:
        with ExitStack() as stack:
            for follower in followers:
                stack.enter_context(follower(override.get()))
            yield
    finally:
        override.reset(token)
