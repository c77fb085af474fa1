"""The unfused backend takes every problem, empty ones included."""

from __future__ import annotations

from te_attn._core.capabilities import Capabilities
from te_attn._core.device import Device
from te_attn._core.problem import Problem
from te_attn._core.rules.common import not_built


def is_built(problem: Problem, device: Device) -> str | None:
    """The build has code for the device."""
    return None if "unfused" in device.built else not_built(device)


class UnfusedCapabilities(Capabilities):
    name = "unfused"
    rules = (is_built,)
