"""What the flash backend refuses, and why."""

from __future__ import annotations

from te_attn._core.capabilities import Capabilities, not_built
from te_attn._core.device import Device
from te_attn._core.problem import FIRST_FEATURES, Problem
from te_attn._core.rules import flash_eight_bits
from te_attn._core.rules.flash_score import compiles_score_function

_MAX_HEAD_QK, _MAX_HEAD_V = 576, 512
_MAX_BUILT_TRAINED_HEAD = 256
_MIN_SHARED_KB = 99
_MAX_ROWS = 1 << 28  # so that a position and a window's bound add up in 32 bits


def _has_tensor_cores(problem: Problem, device: Device) -> str | None:
    if device.arch < 80:
        return f"it needs sm80 or later, and this is {device}"
    if device.shared_memory < _MIN_SHARED_KB * 1024:
        has = device.shared_memory // 1024
        return f"it needs {_MIN_SHARED_KB} KB of shared memory per block, and {device} has {has}"
    return not_built("flash_sm80", device)


def _can_compile_its_kernels(problem: Problem, device: Device) -> str | None:
    if "flash_nvrtc" in device.built or "flash_sm80" not in device.built:
        return None
    if problem.dtype == "float32":
        return "its float32 kernels are compiled by NVRTC, which is missing"
    if problem.needs_grad and max(problem.head_qk, problem.head_v) > _MAX_BUILT_TRAINED_HEAD:
        heads = f"heads above {_MAX_BUILT_TRAINED_HEAD}"
        return f"its backward for {heads} is compiled by NVRTC, which is missing"
    return None


def _heads_fit(problem: Problem, device: Device) -> str | None:
    sizes = problem.head_qk, problem.head_v
    if problem.head_qk > _MAX_HEAD_QK or problem.head_v > _MAX_HEAD_V:
        return f"it takes head sizes up to {_MAX_HEAD_QK}/{_MAX_HEAD_V}, not {sizes[0]}/{sizes[1]}"
    return None


def _rows_fit(problem: Problem, device: Device) -> str | None:
    rows = max(problem.tokens_q or problem.seq_q, problem.tokens_kv or problem.seq_kv)
    return f"it takes up to {_MAX_ROWS} tokens, not {rows}" if rows > _MAX_ROWS else None


def _exact_kernels_compile(problem: Problem, device: Device) -> str | None:
    if (problem.precise or problem.batch_invariant) and "flash_nvrtc" not in device.built:
        return f"its precise and batch-invariant kernels need NVRTC for {device}, and there is none"
    return None


def _is_not_float64(problem: Problem, device: Device) -> str | None:
    if problem.dtype == "float64":
        return "it takes float32, bfloat16 and float16, not float64"
    return None


def _paged_is_inference(problem: Problem, device: Device) -> str | None:
    if problem.kv_format == "paged" and problem.needs_grad:
        return "it has no backward for a paged cache"
    return None


_GPU_RULES = (
    _has_tensor_cores,
    _is_not_float64,
    _heads_fit,
    _can_compile_its_kernels,
    _rows_fit,
    _paged_is_inference,
    _exact_kernels_compile,
    compiles_score_function,
)
_CPU_RULES = (
    lambda _, cpu: not_built("flash_cpu", cpu),
    _is_not_float64,
    _paged_is_inference,
    compiles_score_function,
)


class FlashCapabilities(Capabilities):
    name = "flash"
    features = FIRST_FEATURES | {"precise", "batch_invariant", "shared_dropout", "e4m3"}
    features |= {"block_mask", "score_function"}

    def refusals(self, problem: Problem, device: Device) -> list[str]:
        rules = _GPU_RULES if device.kind == "cuda" else _CPU_RULES
        return [reason for rule in rules if (reason := rule(problem, device))]

    def reads_e4m3(self, problem: Problem, device: Device) -> bool:
        return flash_eight_bits.reads_e4m3(problem, device)

    def why_16_bits(self, problem: Problem, device: Device) -> str | None:
        return flash_eight_bits.why_16_bits(problem, device)
