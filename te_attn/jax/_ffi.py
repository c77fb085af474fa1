"""Calls the extension through XLA's foreign function interface. See csrc/bindings/xla_*."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp

from te_attn._core.device import Device
from te_attn._core.extension import part
from te_attn._core.problem import Problem
from te_attn.jax._call import Arrays

TARGET = "te_attn"

# On import, since a program that was exported elsewhere is never lowered here.
if xla := part("xla"):
    jax.ffi.register_ffi_target(TARGET, xla.cpu_handler, platform="cpu")
    jax.ffi.register_ffi_target(TARGET, xla.cuda_handler, platform="CUDA")


def call_backend(
    problem: Problem,
    device: Device,
    fields: Mapping[str, Any],
    inputs: Arrays,
    results: dict[str, jax.ShapeDtypeStruct],
) -> Arrays:
    """The backend reads what it needs by name: from `fields`, or else from the problem."""
    arrays: dict[str, Any] = inputs | results
    own = {"arch": device.arch, "multiprocessors": device.multiprocessors, **fields}
    own["arrays"] = tuple(arrays)
    description, workspace_bytes = xla.plan(
        lambda name: _as_text(own[name] if name in own else getattr(problem, name)),
        [array.shape for array in arrays.values()],
        _first_gpu() if device.kind == "cuda" else 0,
    )
    # A result, and not XLA's allocator, so that its planner knows of the memory.
    workspace = jax.ShapeDtypeStruct((workspace_bytes,), jnp.uint8)
    call = jax.ffi.ffi_call(TARGET, [*results.values(), workspace])
    return dict(zip(results, call(*inputs.values(), description=description), strict=False))


def _as_text(value: Any) -> str:
    if isinstance(value, tuple):
        return " ".join(map(_as_text, value))
    return str(int(value) if isinstance(value, bool) else value)


@cache
def _first_gpu() -> int:
    return jax.local_devices(backend="cuda")[0].local_hardware_id
