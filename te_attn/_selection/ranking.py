"""Which of the backends that can run a problem is expected to be fastest."""

from __future__ import annotations

from collections.abc import Sequence

from te_attn._device import Device
from te_attn._problem import Problem

DEFAULT_ORDER = ("flash", "fused", "unfused")


def rank(problem: Problem, device: Device, eligible: Sequence[str]) -> tuple[list[str], str]:
    """Two or more built-in backends, fastest first, and the reason for that order."""
    order = [name for name in DEFAULT_ORDER if name in eligible]
    return order, f"first in the default order ({', '.join(DEFAULT_ORDER)}), unmeasured on {device}"
