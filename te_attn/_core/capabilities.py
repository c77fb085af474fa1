"""What a backend says of itself: the features that it computes, and its rules."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Set

from te_attn._core import extension
from te_attn._core.device import Device
from te_attn._core.problem import FIRST_FEATURES, Problem

# One constraint: the reason for refusing, or None if the problem passes.
Rule = Callable[[Problem, Device], str | None]


class Capabilities:
    name: str
    features: Set[str] = FIRST_FEATURES  # it is never given a call that uses any other
    rules: Iterable[Rule] = ()

    def refusals(self, problem: Problem, device: Device) -> list[str]:
        """Every reason why this backend's rules refuse the problem; empty if they accept it."""
        return [reason for rule in self.rules if (reason := rule(problem, device))]


def all_refusals(backend: Capabilities, problem: Problem, device: Device) -> list[str]:
    """`refusals`, after one for each feature that the call uses and the backend lacks."""
    undeclared = sorted(problem.features - backend.features)
    reasons = [f"it does not declare the feature {name!r}" for name in undeclared]
    return reasons + backend.refusals(problem, device)


def not_built(part: str, device: Device) -> str | None:
    """The refusal of a backend whose part of the extension has no code for this device."""
    if part in device.built:
        return None
    if extension.load_error:
        return f"te_attn's extension did not load ({extension.load_error}); reinstall te_attn"
    if device.kind != "cuda":
        return "it is not in this build; reinstall te_attn with TE_ATTN_BUILD_PARTS unset"
    target = f"{device.arch // 10}.{device.arch % 10}"
    return f"it is not built for {device}; reinstall te_attn with TORCH_CUDA_ARCH_LIST={target}"


class PlanError(RuntimeError):
    """A backend found, before it wrote anything, that it cannot run a problem it had accepted."""
