"""When flash refuses a score function. Unfused then runs it."""

from __future__ import annotations

from te_attn._core.device import Device
from te_attn._core.problem import Problem
from te_attn._core.score.program import MAX_CONSTANTS

_SMALLEST_BIAS_SCALE = 1e-20  # the function's value is divided by it


def compiles_score_function(problem: Problem, device: Device) -> str | None:
    if problem.score_function is None:
        return None
    if device.kind != "cuda":
        return "it compiles score functions only for GPUs"
    if "flash_nvrtc" not in device.built:
        return f"it needs NVRTC 12.6 or later, with support for {device}, for a score function"
    program, constants = problem.score_function
    names = [step.operation.split()[0] for step in program.steps]
    if lacking := {name for name in names if name.startswith("aten.")}:
        return f"it cannot compile {', '.join(sorted(lacking))} in a score function"
    if len(constants) > MAX_CONSTANTS:
        return f"it takes up to {MAX_CONSTANTS} numbers in a score function, not {len(constants)}"
    if problem.has_bias_tensor and abs(problem.bias_scale) < _SMALLEST_BIAS_SCALE:
        return f"a score function beside a pre-scale bias needs a larger scale than {problem.scale}"
    if problem.precise and problem.needs_grad:
        return "it has no precise backward through a score function"
    if problem.needs_captured_grad and problem.deterministic:
        return "it adds up captured tensors' gradients with atomics, which are not deterministic"
    if problem.needs_captured_grad and any(x.dtype == "float64" for x in program.captured):
        return "it finds captured tensors' gradients in float32, and one of them is float64"
    return None
