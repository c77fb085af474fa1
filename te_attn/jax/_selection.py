"""Describes a pass and its device to the selector, and reports the choice."""

from __future__ import annotations

import math
import warnings
from functools import cache, lru_cache
from typing import Any

import jax

from te_attn._core import extension
from te_attn._core.device import Device
from te_attn._core.options import Options
from te_attn._core.problem import Problem
from te_attn._core.rules import BACKENDS
from te_attn._core.selection import log
from te_attn._core.selection.selector import NoBackendError, select
from te_attn._core.selection.settings import SWITCHES, Settings
from te_attn.jax import _fused
from te_attn.jax._call import Arrays, Pass, batch_shape

_SHARED = [name for name in Options._fields if name in Problem.__dataclass_fields__]


@cache
def describe_device(platform: str) -> Device:
    """This process's first device of a platform. Unfused is jnp here, so it is always built."""
    if platform == "cpu":
        return Device(kind="cpu", name="CPU", built=extension.built_parts(0) | {"unfused"})
    try:
        gpus: list[Any] = jax.local_devices(backend="cuda") if platform == "cuda" else []
    except RuntimeError:  # a program is being exported for a GPU from a machine with none
        gpus, platform = [], "a GPU that this machine lacks"
    if not gpus:
        return Device(kind=platform, built=frozenset({"unfused"}))
    gpu, cudnn = gpus[0], extension.part("cudnn")
    arch = int(gpu.compute_capability.replace(".", ""))
    return Device(
        kind="cuda",
        name=gpu.device_kind,
        arch=arch,
        shared_memory=gpu.shared_memory_per_block_optin,
        multiprocessors=gpu.core_count,
        cudnn_version=cudnn.version() if cudnn else 0,
        built=extension.built_parts(arch) | {"unfused"},
    )


def describe_problem(step: Pass, arrays: Arrays) -> Problem:
    """With the batch axes merged into one. Packed entries become one thd buffer with gaps."""
    options = step.call.options
    q, k, bias = arrays["q"], arrays["k"], arrays.get("bias")
    if not all(isinstance(size, int) for array in arrays.values() for size in array.shape):
        raise ValueError(f"te_attn selects by size, so it takes no symbolic shape: {q.shape}")

    def count_entries(name: str) -> int:
        return math.prod(batch_shape(name, arrays[name])) if name in arrays else 0

    entries, (seq_q, heads, head_qk), (seq_kv, kv_heads) = (
        count_entries("q"),
        q.shape[-3:],
        k.shape[-3:-1],
    )
    is_padded, is_packed = "q_lengths" in arrays, "q_starts" in arrays
    form = "thd" if is_packed else "bshd"
    has_diagonal = options.window != (-1, -1) or "slopes" in arrays
    own: dict[str, Any] = {
        "dtype": q.dtype.name,
        "batch": entries * arrays["q_starts"].shape[-1] if is_packed else entries,
        "heads": heads,
        "kv_heads": kv_heads,
        "head_qk": head_qk,
        "head_v": arrays["v"].shape[-1],
        "seq_q": seq_q,
        "seq_kv": seq_kv,
        "tokens_q": entries * seq_q * is_packed,
        "tokens_kv": entries * seq_kv * is_packed,
        "q_format": form,
        "kv_format": form,
        "layout": f"{form}_{form}_{form}",
        "mask_type": "arbitrary" if "mask" in arrays else _mask_type(options, is_padded),
        "padding": "cu_seqlens" if is_padded else "none",
        "has_gaps": is_packed,
        "bottom_right": options.bottom_right and has_diagonal and (is_padded or seq_q != seq_kv),
        "bias_shape": () if bias is None else (count_entries("bias"), *bias.shape[-3:]),
        "bias_dtype": "" if bias is None else bias.dtype.name,
        "slopes_per_sequence": count_entries("slopes") > 1,
        "has_sink": "sink" in arrays,
        "shares_dropout": step.call.shares_dropout,
        "has_offsets": "q_offsets" in arrays,
        "needs_grad": bool(step.varied),
        "needs_bias_grad": "bias" in step.varied,
        "returns_lse": "dlse" in arrays,
    }
    return Problem(**{name: getattr(options, name) for name in _SHARED} | own)


def _mask_type(options: Options, is_padded: bool) -> str:
    causal = "causal_bottom_right" if options.bottom_right else "causal"
    return "_".join(["padding"] * is_padded + [causal] * (options.window[1] == 0)) or "no_mask"


def choose(problem: Problem, device: Device, settings: Settings) -> str:
    """The backend's name. Raises `NoBackendError`."""
    refusals = [(name, "it takes torch's tensors") for name in BACKENDS if name not in SWITCHES]
    if device.kind == "cuda":
        refusals += [("fused", reason) for reason in _fused.refusals(problem, device)]
    failures = (*settings.failures, *refusals)
    return _select_and_log(problem, device, settings._replace(failures=failures))


@lru_cache(maxsize=1024)
def _select_and_log(problem: Problem, device: Device, settings: Settings) -> str:
    log.set_verbosity(settings.verbosity)
    try:
        selection = select(problem, device, settings)
    except NoBackendError as error:
        log.log_selection(problem, device, error, jax_version=jax.__version__)
        raise
    log.log_selection(problem, device, selection, jax_version=jax.__version__)
    is_wanted = settings.forced or settings.disabled >= {"flash", "fused"} or problem.is_empty
    could_be_fast = device.kind == "cuda" and problem.dtype in ("float16", "bfloat16")
    if selection.eligible == ("unfused",) and could_be_fast and not is_wanted:
        warnings.warn(f"te_attn is using its slow backend, unfused:\n{selection}", stacklevel=1)
    return "unfused" if problem.is_empty else selection.backend  # kernels are spared sizes of 0
