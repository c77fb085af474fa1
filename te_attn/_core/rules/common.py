"""Rules, and wording, that several backends share."""

from __future__ import annotations

from te_attn._core import extension
from te_attn._core.capabilities import Rule
from te_attn._core.device import Device
from te_attn._core.problem import Problem


def not_built(device: Device) -> str:
    """The refusal of a backend that has no code for this device."""
    if extension.load_error:
        return f"te_attn's extension did not load ({extension.load_error}); reinstall te_attn"
    if device.kind != "cuda":
        return "it is not in this build; reinstall te_attn with TE_ATTN_BUILD_PARTS unset"
    target = f"{device.arch // 10}.{device.arch % 10}"
    return f"it is not built for {device}; reinstall te_attn with TORCH_CUDA_ARCH_LIST={target}"


def is_built(part: str) -> Rule:
    return lambda _, device: None if part in device.built else not_built(device)


def pages_need_no_gradient(problem: Problem, device: Device) -> str | None:
    if problem.kv_format == "paged" and problem.needs_grad:
        return "it has no backward for a paged cache"
    return None
