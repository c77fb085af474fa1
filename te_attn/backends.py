"""What it takes to add a backend of your own. docs/backends.md has an example."""

from __future__ import annotations

from functools import partial

from te_attn._core.capabilities import PlanError
from te_attn._core.device import Device
from te_attn._core.operands import Gradients, Inputs, Outputs, Rows
from te_attn._core.problem import Problem
from te_attn._core.rules import BACKENDS
from te_attn._core.selection.settings import SWITCHES
from te_attn._torch.backends import PLANNERS
from te_attn._torch.backends.base import Backend, LaunchOnViews
from te_attn._torch.selection.choices import revise

__all__ = [
    "Backend",
    "Device",
    "Gradients",
    "Inputs",
    "Outputs",
    "PlanError",
    "Problem",
    "Rows",
    "register",
    "unregister",
]


def register(backend: Backend) -> None:
    """Add a backend. It runs every call that it accepts, ahead of those added before it."""
    if not isinstance(backend, Backend):
        raise TypeError(f"backend is {backend!r}; expected an instance of a subclass of Backend")
    name = getattr(backend, "name", None)
    if not isinstance(name, str) or not name.isidentifier() or name != name.lower():
        raise ValueError(f"backend.name is {name!r}; expected a lower-case identifier")
    if name in BACKENDS or name in SWITCHES or name == "auto":
        raise ValueError(f"backend.name is {name!r}, which is taken; expected a new name")
    BACKENDS[name], PLANNERS[name] = backend, partial(LaunchOnViews, backend)
    revise()


def unregister(name: str) -> None:
    """Remove a backend that `register` added."""
    if name not in BACKENDS or name in SWITCHES:
        added = [known for known in BACKENDS if known not in SWITCHES]
        raise ValueError(f"name is {name!r}; expected one of the registered backends, {added}")
    del BACKENDS[name], PLANNERS[name]
    revise()
