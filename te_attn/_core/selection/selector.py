"""The choice of a backend, as a pure function of a problem, a device and the settings."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from te_attn._core.capabilities import all_refusals, as_given_to, why_16_bits
from te_attn._core.device import Device
from te_attn._core.problem import Problem
from te_attn._core.rules import BACKENDS
from te_attn._core.selection import ranking
from te_attn._core.selection.settings import SWITCHES, Settings

FORCED = "forced by use_backend or backend="


@dataclass(frozen=True)
class Selection:
    """The backend chosen for a call, and why. Prints as a table."""

    backend: str
    reason: str
    refusals: dict[str, list[str]]  # every backend's reasons; empty for one that could run
    eligible: tuple[str, ...] = field(repr=False)  # those that could run, the chosen one first
    problem: Problem = field(repr=False)
    why_16_bits: str | None = None  # if the call permits 8-bit products, and does not get them

    @property
    def uses_fp8(self) -> bool:
        """Whether the backend quantises the call's inputs."""
        return self.problem.fp8 and not self.why_16_bits

    def __str__(self) -> str:
        rows = [(self.backend, "selected", self.reason)]
        if self.problem.fp8:
            rows.append(("", "8 bits" if self.uses_fp8 else "16 bits", self.why_16_bits or ""))
        rows += [(name, "can run", "") for name in self.eligible if name != self.backend]
        return _table([("backend", "status", "reason"), *rows, *_refusal_rows(self.refusals)])


class NoBackendError(ValueError):
    """No backend can run a call, or the forced one cannot. `refusals` has each one's reasons."""

    def __init__(self, message: str, refusals: dict[str, list[str]] | None = None) -> None:
        super().__init__(message)
        self.refusals = refusals or {}


def select(problem: Problem, device: Device, settings: Settings) -> Selection:
    """Choose a backend, or raise `NoBackendError`."""
    refusals = {name: _refusals(name, problem, device, settings) for name in sorted(BACKENDS)}
    eligible = [name for name, reasons in refusals.items() if not reasons]
    if not eligible or (settings.forced and settings.forced not in eligible):
        heading = "No dot product attention backend is available for this call"
        if settings.forced:
            heading += f": {settings.forced} is forced, and refuses"
        rows = _refusal_rows(refusals) + [(name, "can run", "") for name in eligible]
        raise NoBackendError(f"{heading}.\n{_table(rows)}", refusals)
    order, reason = _rank(problem, device, eligible, dict(settings.tuned))
    if settings.forced:
        order.sort(key=lambda name: name != settings.forced)
        reason = FORCED
    why_16 = None
    if problem.fp8:  # flash is the one that might have had 8-bit kernels, so its reason says most
        why_16 = why_16_bits(BACKENDS[order[0]], problem, device)
        why_16 = why_16 and (why_16_bits(BACKENDS["flash"], problem, device) or why_16)
    return Selection(order[0], reason, refusals, tuple(order), problem, why_16)


def invariant_if_possible(problem: Problem, device: Device, settings: Settings) -> Problem:
    """With `batch_invariant`, unless that would leave the call with no backend."""
    invariant = replace(problem, batch_invariant=True)
    names = [settings.forced] if settings.forced else BACKENDS
    is_refused = all(_refusals(name, invariant, device, settings) for name in names)
    return problem if is_refused else invariant


def _refusals(name: str, problem: Problem, device: Device, settings: Settings) -> list[str]:
    reasons = [reason for failed, reason in settings.failures if failed == name]
    if name in settings.disabled and name != settings.forced:
        reasons.append(f"{SWITCHES[name]}=0")
    if problem.higher_order and name != "unfused":
        reasons.append("torch.func, forward mode and second derivatives need the unfused backend")
    return reasons + all_refusals(BACKENDS[name], problem, device)


def _rank(
    problem: Problem, device: Device, eligible: list[str], tuned: ranking.Timings
) -> tuple[list[str], str]:
    if len(eligible) == 1:
        return eligible, "the only backend that can run this call"
    order, reason = [name for name in eligible if name in SWITCHES], ""
    if len(order) > 1:
        order, reason = ranking.rank(problem, device, order, tuned)
        given = as_given_to(BACKENDS["flash"], problem, device)
        if "flash" in order and (given.fp8 or given.e4m3):
            order.sort(key=lambda name: name != "flash")
            reason = "it has 8-bit kernels for this call"
    registered = [name for name in reversed(BACKENDS) if name in eligible and name not in SWITCHES]
    if registered:
        reason = "a registered backend comes before the built-in ones"
    return [*registered, *order], reason


def _refusal_rows(refusals: Mapping[str, Sequence[str]]) -> list[tuple[str, str, str]]:
    return [
        ("", "", reason) if index else (name, "refused", reason)
        for name, reasons in refusals.items()
        for index, reason in enumerate(reasons)
    ]


def _table(rows: Sequence[tuple[str, str, str]]) -> str:
    width = max(len(name) for name, _, _ in rows)
    return "\n".join(f"{name:{width}}  {status:8}  {why}".rstrip() for name, status, why in rows)
