"""When flash reads e4m3 inputs itself, and when quantising 16-bit ones pays."""

from __future__ import annotations

from te_attn._core.device import Device
from te_attn._core.problem import FIRST_FEATURES, MOST_DECODED_ROWS, Problem
from te_attn._core.rules.flash_plan import keys_per_query, read_switches

_E4M3_FEATURES = FIRST_FEATURES - {"dropout"} | {"e4m3"}
# Each of these makes the softmax set the pace, so that a faster product gains nothing.
_SLOW_FEATURES = frozenset({"arbitrary_mask", "bias", "alibi"})
_QUANTIZED_FEATURES = FIRST_FEATURES - _SLOW_FEATURES - {"dropout", "offsets", "paged_cache"}
_ROW_BYTES = 16  # that the kernels move at a time
_NARROWEST_QUANTIZED_HEAD, _WIDEST_HEAD = 104, 256
# Quantising takes as long as 8 bits save on about this many scores of each query and of each key.
_BREAK_EVEN_SCORES, _BREAK_EVEN_SCORES_OF_WIDE_HEADS = 3072, 2048


def reads_e4m3(problem: Problem, device: Device) -> bool:
    if device.kind != "cuda":
        return True
    has_kernel = "flash_nvrtc" in device.built and problem.dtype in ("float16", "bfloat16")
    has_kernel &= problem.head_qk % _ROW_BYTES == problem.head_v % _ROW_BYTES == 0
    has_kernel &= problem.head_qk <= 576 and problem.head_v <= 512
    if not has_kernel or not problem.features <= _E4M3_FEATURES:
        return False
    if problem.e4m3 == "kv" or problem.kv_format == "paged" or problem.seq_q <= MOST_DECODED_ROWS:
        return True
    # With no 8-bit product, it is quicker to widen once than in every tile.
    is_plain = not problem.features & _SLOW_FEATURES and problem.padding != "mask"
    return is_plain and _has_hopper_kernels(device) and _widest(problem) <= _WIDEST_HEAD


def why_16_bits(problem: Problem, device: Device) -> str | None:
    if not _has_hopper_kernels(device):
        return f"8-bit products need Hopper's kernels and NVRTC, and this is {device}"
    if problem.dtype not in ("float16", "bfloat16"):
        return f"only float16 and bfloat16 are quantised, not {problem.dtype}"
    others = problem.features - _QUANTIZED_FEATURES
    if others or problem.padding == "mask":
        return f"no 8-bit kernel has the feature {min(others, default='padding mask')!r}"
    if problem.head_qk < _NARROWEST_QUANTIZED_HEAD or _widest(problem) > _WIDEST_HEAD:
        return (
            f"8 bits are faster only for head sizes {_NARROWEST_QUANTIZED_HEAD} to {_WIDEST_HEAD}"
        )
    if problem.softcap and problem.head_qk + problem.head_v <= 320:
        return "with softcap, the softmax sets the pace at this head size"
    if problem.padding != "none" and problem.kv_format != "thd" and problem.seq_q < problem.seq_kv:
        return "only the device knows how full the cache is"
    queries = (problem.tokens_q or problem.batch * problem.seq_q) * problem.heads
    keys = (problem.tokens_kv or problem.batch * problem.seq_kv) * problem.kv_heads
    break_even = _BREAK_EVEN_SCORES_OF_WIDE_HEADS if problem.head_qk > 192 else _BREAK_EVEN_SCORES
    if queries * keys_per_query(problem) < break_even * (queries + keys):
        return "rows this short gain less than quantising costs"
    return None


def _has_hopper_kernels(device: Device) -> bool:
    is_allowed = read_switches().family.strip().lower() != "sm80"
    return is_allowed and {"flash_sm90", "flash_nvrtc"} <= device.built


def _widest(problem: Problem) -> int:
    return max(problem.head_qk, problem.head_v)
