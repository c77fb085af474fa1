"""What a backend says of itself: the features that it computes, and its rules."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Set
from dataclasses import replace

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

    def reads_e4m3(self, problem: Problem, device: Device) -> bool:
        """If not, e4m3 inputs are widened for it. If so, it must declare the feature "e4m3"."""
        return False

    def why_16_bits(self, problem: Problem, device: Device) -> str | None:
        """Why it would not use the 8-bit products that `problem.fp8` permits; None if it would."""
        return f"{self.name} has no 8-bit kernels"


def why_16_bits(backend: Capabilities, problem: Problem, device: Device) -> str | None:
    """For a problem that permits 8 bits."""
    for name in ("precise", "batch_invariant"):
        if name in problem.features:
            return f"{name} is set"
    return "the inputs are e4m3 already" if problem.e4m3 else backend.why_16_bits(problem, device)


def as_given_to(backend: Capabilities, problem: Problem, device: Device) -> Problem:
    """The problem without the 8 bits that a backend does not use."""
    if problem.fp8 and why_16_bits(backend, problem, device):
        problem = replace(problem, fp8=False)
    if problem.e4m3 and not backend.reads_e4m3(problem, device):
        others = tuple(each for each in problem.other_operands if "e4m3" not in each)
        problem = replace(problem, e4m3="", other_operands=others)
    return problem


def all_refusals(backend: Capabilities, problem: Problem, device: Device) -> list[str]:
    """`refusals`, after one for each feature that the call uses and the backend lacks."""
    problem = as_given_to(backend, problem, device)
    undeclared = sorted(problem.features - backend.features)
    reasons = [f"it does not declare the feature {name!r}" for name in undeclared]
    return reasons + backend.refusals(problem, device)


def not_built(part: str, device: Device) -> str | None:
    """The refusal of a backend whose part of the extension has no code for this device."""
    if part in device.built:
        return None
    if device.kind not in ("cpu", "cuda"):
        return f"it has no kernels for {device}"
    if extension.load_error:
        return f"te_attn's extension did not load ({extension.load_error}); reinstall te_attn"
    if device.kind != "cuda":
        return "it is not in this build; reinstall te_attn with TE_ATTN_BUILD_PARTS unset"
    target = f"{device.arch // 10}.{device.arch % 10}"
    return f"it is not built for {device}; reinstall te_attn with TORCH_CUDA_ARCH_LIST={target}"


class PlanError(RuntimeError):
    """A backend found, before it wrote anything, that it cannot run a problem it had accepted."""
