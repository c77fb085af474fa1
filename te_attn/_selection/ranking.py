"""Which of the backends that can run a problem is expected to be fastest."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from te_attn._device import Device
from te_attn._problem import Problem
from te_attn._selection.traits import Traits, has_changing_lengths

# Written by `python -m te_attn tune --ranking`, from the benchmark's results.
HOPPER_RANKING = Path(__file__).with_name("hopper_ranking.json")

FLASH_FIRST = ("flash", "fused", "unfused")
FUSED_FIRST = ("fused", "flash", "unfused")
TUNED = "fastest when tuned on this"

Timings = Mapping[str, float | None]  # microseconds; None for a backend that could not be timed


class Measured(NamedTuple):
    """One problem of the shipped ranking."""

    row: str
    mode: str
    traits: Traits
    timings: Timings


def rank(
    problem: Problem, device: Device, eligible: Sequence[str], tuned: Timings | None = None
) -> tuple[list[str], str]:
    """Two or more built-in backends, fastest first, and the reason for that order."""
    if prefers_flash_by_rule(problem, eligible):
        reason = "lengths like these change from call to call, and cuDNN plans for each new size"
        return _among(FLASH_FIRST, eligible), reason
    default = _among(default_order(device), eligible)
    if tuned and covers(tuned, eligible):
        return _by_time(tuned, default, f"{TUNED} {device.name}")
    if "flash_sm90" in device.built and {"flash", "fused"} <= set(eligible):
        card, measured = _shipped(HOPPER_RANKING)
        mode, traits = "train" if problem.needs_grad else "forward", Traits.of(problem)
        if candidates := [entry for entry in measured if entry.mode == mode]:
            nearest = min(candidates, key=lambda entry: traits.distance(entry.traits))
            reason = f"fastest on the nearest measured problem, {nearest.row} {mode} on an {card}"
            return _by_time(nearest.timings, default, reason)
    order = ", ".join(default_order(device))
    return default, f"first in the default order ({order}), unmeasured on {device}"


def default_order(device: Device) -> tuple[str, ...]:
    """cuDNN leads where it has tensor-core instructions that our kernels do not use."""
    has_newer_tensor_cores = 90 <= device.arch < 120 and "flash_sm90" not in device.built
    return FUSED_FIRST if has_newer_tensor_cores else FLASH_FIRST


def prefers_flash_by_rule(problem: Problem, eligible: Sequence[str]) -> bool:
    return has_changing_lengths(problem) and "flash" in eligible and "fused" in eligible


def covers(timings: Timings, eligible: Sequence[str]) -> bool:
    """Unfused is timed only on small problems; elsewhere it comes last."""
    return all(name in timings or name == "unfused" for name in eligible)


def _among(order: Sequence[str], eligible: Sequence[str]) -> list[str]:
    return [name for name in order if name in eligible]


def _by_time(timings: Timings, default: list[str], reason: str) -> tuple[list[str], str]:
    times = {name: time for name in default if (time := timings.get(name))}
    fastest = sorted(times, key=times.__getitem__)
    figures = ", ".join(f"{name} {times[name]:.0f} µs" for name in fastest) or "none ran"
    return fastest + [name for name in default if name not in times], f"{reason} ({figures})"


@cache
def _shipped(path: Path) -> tuple[str, list[Measured]]:
    if not path.exists():
        return "", []
    ranking = json.loads(path.read_text())
    return ranking["device"], [
        Measured(
            entry["row"],
            entry["mode"],
            Traits(entry["head"], entry["keys"], entry["rows"], tuple(entry["features"])),
            entry["us"],
        )
        for entry in ranking["problems"]
    ]
