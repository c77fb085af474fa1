"""Which of the backends that can run a problem is expected to be fastest."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from te_attn._core.device import Device
from te_attn._core.problem import Problem
from te_attn._core.rules.fused_geometry import pads_packed_gradients
from te_attn._core.selection import measured
from te_attn._core.selection.traits import Traits, count_scores, has_changing_lengths

FLASH_FIRST = ("flash", "fused", "unfused")
FUSED_FIRST = ("fused", "flash", "unfused")
FUSED_LAST = ("flash", "unfused", "fused")
TUNED = "fastest when tuned on this"

_MOST_HOST_BOUND_SCORES = 1 << 20
# The scores' standard deviation if the inputs' is 1: 1 by default, and up to 16 at a scale of 1.
_LARGEST_USUAL_DEVIATION = 64
# Flash takes a near tie, as it has no plan to build. Odd lengths seldom come twice.
_TIE, _TIE_AT_ODD_LENGTHS = 0.98, 0.95
_DOUBT = 0.95  # widens the tie for each feature after the first, as they were timed only alone

Timings = Mapping[str, float | None]  # microseconds; None for a backend that could not be timed


def rank(
    problem: Problem, device: Device, eligible: Sequence[str], tuned: Timings | None = None
) -> tuple[list[str], str]:
    """Two or more built-in backends, fastest first, and the reason for that order."""
    if fixed := fixed_order(problem, eligible):
        return _among(fixed[0], eligible), fixed[1]
    default = _among(default_order(device), eligible)
    if tuned and covers(tuned, eligible):
        return _by_time(tuned, default, f"{TUNED} {device.name}")
    is_measured = "flash_sm90" in device.built and "flash" in eligible and "fused" in eligible
    if is_measured and (model := measured.load(measured.HOPPER_TIMINGS, problem.needs_grad)):
        traits = Traits.of(problem)
        speedup = model.speedup(traits)
        tie = _TIE_AT_ODD_LENGTHS if "partial-tile" in traits.features else _TIE
        tie *= _DOUBT ** max(len(traits.extras) - 1, 0)
        reason = f"timings on an {model.card} put flash at {speedup:.2f}× the speed of fused here"
        return _among(FLASH_FIRST if speedup >= tie else FUSED_FIRST, eligible), reason
    order = ", ".join(default_order(device))
    return default, f"first in the default order ({order}), unmeasured on {device}"


def default_order(device: Device) -> tuple[str, ...]:
    """cuDNN leads where it has tensor-core instructions that our kernels do not use."""
    has_newer_tensor_cores = 90 <= device.arch < 120 and "flash_sm90" not in device.built
    return FUSED_FIRST if has_newer_tensor_cores else FLASH_FIRST


def fixed_order(problem: Problem, eligible: Sequence[str]) -> tuple[Sequence[str], str] | None:
    """An order that no timing may change, and its reason."""
    if "fused" not in eligible:
        return None
    deviation = problem.scale * math.sqrt(problem.head_qk)
    if min(deviation, problem.softcap or math.inf) > _LARGEST_USUAL_DEVIATION:
        return FUSED_LAST, "this softmax_scale makes huge scores, at which cuDNN loses precision"
    reason = "flash" in eligible and _why_flash_wins(problem)
    return (FLASH_FIRST, reason) if reason else None


def _why_flash_wins(problem: Problem) -> str:
    """Why flash beats fused here whatever their kernels' times; empty if it need not."""
    if problem.dropout:
        return "cuDNN's dropout has been seen to give four query rows one pattern"
    if pads_packed_gradients(problem):
        return "at this head size cuDNN's backward takes memory as if no sequence were short"
    if has_changing_lengths(problem):
        return "lengths like these change from call to call, and cuDNN plans for each new size"
    if count_scores(problem) <= _MOST_HOST_BOUND_SCORES:
        return "a call this small is bound by the host, where flash has less to do"
    return ""


def covers(timings: Timings, eligible: Sequence[str]) -> bool:
    """Whether each has been timed. Unfused need not be: untimed, it comes last."""
    return all(name in timings or name == "unfused" for name in eligible)


def _among(order: Sequence[str], eligible: Sequence[str]) -> list[str]:
    return [name for name in order if name in eligible]


def _by_time(timings: Timings, default: list[str], reason: str) -> tuple[list[str], str]:
    times = {name: time for name in default if (time := timings.get(name))}
    fastest = sorted(times, key=times.__getitem__)
    figures = ", ".join(f"{name} {times[name]:.0f} µs" for name in fastest) or "none ran"
    return fastest + [name for name in default if name not in times], f"{reason} ({figures})"
