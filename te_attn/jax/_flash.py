"""The flash backend: puts arrays with one batch axis into the forms that its kernels take."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from te_attn._core.device import Device
from te_attn._core.nvrtc.kernels import kernel_set
from te_attn._core.problem import Problem
from te_attn._core.rules import flash_plan
from te_attn.jax._call import AXES, Arrays, Pass, result_type
from te_attn.jax._ffi import call_backend


def run(step: Pass, arrays: Arrays, problem: Problem, device: Device) -> Arrays:
    is_packed = problem.q_format == "thd"
    inputs = {name: _for_kernel(name, x, problem) for name, x in arrays.items() if _is_dense(name)}
    inputs |= _rows(arrays, "q", problem.seq_q) | _rows(arrays, "kv", problem.seq_kv)
    types = {name: jax.ShapeDtypeStruct(*result_type(name, inputs)) for name in step.results}
    results = call_backend(problem, device, _fields(step, problem, device), inputs, types)
    for name, result in results.items():
        shape, _ = result_type(name, arrays)
        if is_packed and AXES[name] == "hq":
            result = result.reshape(shape[1], shape[0], shape[2]).swapaxes(0, 1)
        results[name] = result.reshape(shape)
    return results


def _fields(step: Pass, problem: Problem, device: Device) -> dict[str, Any]:
    if device.kind == "cpu":
        return {"backend": "flash_cpu"}
    plan = flash_plan.plan(problem, device, step.call.switches)
    return {
        "backend": "flash",
        "is_hopper": "flash_sm90" in device.built,
        "run_time": kernel_set(device.arch) if "flash_nvrtc" in device.built else "",
        **plan._asdict(),
    }


def _is_dense(name: str) -> bool:
    return AXES[name] != "."


def _for_kernel(name: str, array: Array, problem: Problem) -> Array:
    if name == "seed":
        return jnp.pad(array[0, 0], (0, 2))  # int64 [2]
    if name == "sink":
        return array[0]
    if problem.q_format != "thd":
        return array
    if name == "slopes":
        return array.repeat(problem.batch // len(array), axis=0) if len(array) > 1 else array
    if AXES[name] == "hq":
        return array.swapaxes(0, 1).reshape(1, problem.heads, -1)
    return array.reshape(1, -1, *array.shape[2:])


def _rows(arrays: Arrays, side: str, rows: int) -> Arrays:
    """The sequences of all batch entries, one after another."""
    found = {}
    if (lengths := arrays.get(f"{side}_lengths")) is not None:
        lengths = jnp.clip(lengths, 0, rows).ravel()
        found["cu_seqlens"] = jnp.cumulative_sum(lengths, dtype=jnp.int32, include_initial=True)
    if (starts := arrays.get(f"{side}_starts")) is not None:
        firsts = rows * jnp.arange(len(starts) + 1, dtype=jnp.int32)
        found["starts"] = jnp.concatenate([(starts + firsts[:-1, None]).ravel(), firsts[-1:]])
    if (offsets := arrays.get(f"{side}_offsets")) is not None:
        found["offsets"] = offsets.ravel()
    return {f"{side}_{name}": array for name, array in found.items()}
