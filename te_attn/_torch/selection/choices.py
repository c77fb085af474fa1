"""Selections for real calls: remembered, logged once, and revised when a backend fails to plan."""

from __future__ import annotations

import threading
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch

from te_attn._core.capabilities import PlanError, all_refusals
from te_attn._core.device import Device
from te_attn._core.problem import Problem
from te_attn._core.rules import BACKENDS
from te_attn._core.selection import log
from te_attn._core.selection.selector import NoBackendError, Selection, select
from te_attn._core.selection.settings import SWITCHES, Settings, override, read_settings
from te_attn._torch import devices
from te_attn._torch.internals import in_backward, value_for_backward
from te_attn._torch.selection import tuning
from te_attn._torch.warn import warn

MAX_REMEMBERED = 1024
_VERSIONS = {"torch_version": str(torch.__version__)}

plans: dict[Any, Any] = {}  # the plan cache of op/cache.py, emptied whenever a choice may change

_lock = threading.Lock()
_failures: dict[tuple[Problem, torch.device], tuple[tuple[str, str], ...]] = {}
_warned: set[object] = set()


def current_override() -> str | None:
    """The backend that `use_backend` forces."""
    name = override.get()
    return value_for_backward(override) if name is None and in_backward() else name


def current_settings(backend: str | None = None) -> Settings:
    """The settings at this moment, for a call that names `backend`."""
    return read_settings(current_override() or backend)


@lru_cache(maxsize=MAX_REMEMBERED)
def choose(problem: Problem, device: torch.device, settings: Settings) -> Selection:
    """`select` for a real device."""
    description = devices.describe(device)
    if not settings.forced:
        settings = settings._replace(failures=_failures.get((problem, device), ()))
        settings = settings._replace(tuned=tuple(tuning.recall(problem, description).items()))
    log.set_verbosity(settings.verbosity)
    try:
        selection = select(problem, description, settings)
    except NoBackendError as error:
        log.log_selection(problem, description, error, **_VERSIONS)
        raise
    log.log_selection(problem, description, selection, **_VERSIONS)
    _warn_of_slow_path(selection, description, settings)
    return selection


def choose_again(
    problem: Problem, device: torch.device, settings: Settings, backend: str, error: PlanError
) -> Selection:
    """The choice from now on, given that `backend` has failed to plan this problem."""
    reason = f"it failed to plan this call: {error}"
    if settings.forced:
        message = (
            f"No dot product attention backend is available: {backend} is forced, and {reason}"
        )
        raise NoBackendError(message, {backend: [reason]}) from error
    with _lock:
        known = dict(_failures.pop((problem, device), ())) | {backend: reason}
        _failures[problem, device] = tuple(known.items())
        if len(_failures) > MAX_REMEMBERED:
            del _failures[next(iter(_failures))]
    revise()
    # Not through the cache, which another thread may be filling with the failed choice.
    selection = choose.__wrapped__(problem, device, settings)
    message = f"te_attn is using {selection.backend} in place of {backend}, as {reason}"
    _warn_once_per_cause(reason, message)
    return selection


def holds_for_like_lengths(selection: Selection, device: torch.device, settings: Settings) -> bool:
    """Whether flash is the choice for all `like_key_lengths`, so that they can share its plan."""
    problem, lengths = selection.problem, selection.problem.like_key_lengths
    if not lengths or selection.backend != "flash" or problem.is_empty:
        return False
    if not settings.forced and (settings.autotune or BACKENDS.keys() != SWITCHES.keys()):
        return False  # a timing or a registered backend's rule may depend on the exact length
    description = devices.describe(device)
    ends = [replace(problem, seq_kv=length) for length in (lengths[0], lengths[-1])]
    if not settings.forced and any(tuning.recall(end, description) for end in ends):
        return False
    return not any(all_refusals(BACKENDS["flash"], end, description) for end in ends)


def revise() -> None:
    """Make every choice anew: after tuning, a failed plan, or a change of the backends."""
    choose.cache_clear()
    plans.clear()


def reset() -> None:
    """Forget every selection, failure and warning."""
    revise()
    tuning.forget()
    _failures.clear()
    _warned.clear()


def _warn_of_slow_path(selection: Selection, device: Device, settings: Settings) -> None:
    problem = selection.problem
    asked_for = settings.forced or set(SWITCHES) - settings.disabled == {"unfused"}
    if selection.eligible != ("unfused",) or device.kind != "cuda" or asked_for:
        return
    if not problem.is_empty and not settings.failures:
        message = f"te_attn is using its slow backend, unfused, for a {problem.dtype} call:"
        _warn_once_per_cause(str(selection.refusals), f"{message}\n{selection}")


def _warn_once_per_cause(cause: str, message: str) -> None:
    # Causes that differ only in a size are one cause.
    key = "".join(character for character in cause if not character.isdigit())
    with _lock:
        is_new = key not in _warned
        _warned.add(key)
    if is_new:
        warn(message)
