"""Where cuDNN builds a plan and may compute wrongly, as torch and Transformer Engine have found.

Most need a GPU or a release that the tests have not run on. docs/cudnn.md gives each one's source.
"""

from __future__ import annotations

from te_attn._core.capabilities import Rule
from te_attn._core.device import Device
from te_attn._core.problem import Problem


def decoding_on_blackwell(problem: Problem, device: Device) -> str | None:
    version = device.cudnn_version
    is_faulty = 91900 <= version <= 92500 and version != 92401
    if is_faulty and problem.seq_q == 1 and device.arch // 10 in (10, 11):
        return f"on {device} cuDNN 9.19 to 9.25.0 corrupts the result of one query; upgrade it"
    return None


def cache_on_consumer_gpus(problem: Problem, device: Device) -> str | None:
    follows_keys = problem.seq_q < problem.seq_kv and (problem.bottom_right or problem.seq_q == 1)
    is_affected = device.arch == 89 or device.arch // 10 == 12
    if is_affected and follows_keys and problem.padding == "cu_seqlens":
        return f"on {device} cuDNN has a known bug with a key-value cache"
    return None


def long_window(problem: Problem, device: Device) -> str | None:
    if device.cudnn_version == 91400 and problem.window[0] >= 0 and problem.seq_kv > 1024:
        return "cuDNN 9.14.0 computes windows wrongly over more than 1024 keys; upgrade it"
    return None


def unequal_wide_heads(problem: Problem, device: Device) -> str | None:
    sizes = (problem.head_qk, problem.head_v)
    is_affected = 128 <= min(sizes) < max(sizes) <= 256 and sizes != (192, 128)
    if is_affected and problem.needs_grad and device.arch == 90 and device.cudnn_version >= 91100:
        return f"cuDNN's backward has a known bug with head sizes {sizes[0]} and {sizes[1]}"
    return None


def dropout_release(problem: Problem, device: Device) -> str | None:
    if problem.dropout and 91100 < device.cudnn_version < 91400:
        return "cuDNN 9.11.1 to 9.13 has a known bug with dropout; upgrade it"
    return None


def dropout_rate(problem: Problem, device: Device) -> str | None:
    if problem.dropout * 16 % 1 and _is_untested_gpu(device):
        return f"on {device} cuDNN may round a dropout of {problem.dropout} to a multiple of 1/16"
    return None


def single_rows(problem: Problem, device: Device) -> str | None:
    if not _is_untested_gpu(device):
        return None
    if problem.seq_kv == 1:
        return f"on {device} cuDNN is not known to be right for one key"
    wide_causal = max(problem.head_qk, problem.head_v) > 128 and problem.window[1] == 0
    if problem.seq_q == 1 and (problem.dropout or (wide_causal and not problem.bottom_right)):
        feature = "dropout" if problem.dropout else "a top-left causal mask at this head size"
        return f"on {device} cuDNN is not known to be right for one query with {feature}"
    return None


def _is_untested_gpu(device: Device) -> bool:
    """On Hopper, the tests show that these cases are right."""
    return device.arch >= 80 and device.arch != 90


ERRATA: tuple[Rule, ...] = (
    decoding_on_blackwell,
    cache_on_consumer_gpus,
    long_window,
    unequal_wide_heads,
    dropout_release,
    dropout_rate,
    single_rows,
)
