"""The fused backend, for the problems that are one cuDNN graph and need no guard."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from te_attn._core.capabilities import PlanError
from te_attn._core.device import Device
from te_attn._core.extension import part
from te_attn._core.problem import Problem
from te_attn._core.rules.fused_geometry import geometry_of, has_bias_operand, may_have_dead_rows
from te_attn.jax._call import Arrays, Pass, result_type
from te_attn.jax._ffi import call_backend

_READ = ("q", "k", "v", "slopes", "out", "dout", "lse")


def refusals(problem: Problem, device: Device) -> Iterator[str]:
    """Beyond the backend's own rules."""
    plan = geometry_of(problem, device.arch, False)
    guarded = {
        "a bias or mask tensor": has_bias_operand(problem),
        "padding, or rows that may see no key": may_have_dead_rows(problem),
        "a softmax sink": problem.has_sink,
        "dropout": problem.dropout,
        "the max logit": problem.returns_max_logit,
        "decoding at this length": problem.padding == "none" and plan.seq_kv != problem.seq_kv,
    }
    yield from (f"under JAX it has no guard for {what}" for what, used in guarded.items() if used)


def run(step: Pass, arrays: Arrays, problem: Problem, device: Device) -> Arrays:
    plan = geometry_of(problem, device.arch, step.is_backward)
    inputs = {name: arrays[name] for name in _READ if name in arrays}
    if plan.has_lengths:  # cuDNN mishandles a partial tile without them
        inputs["lengths_q"] = jnp.full(plan.batch, problem.seq_q, jnp.int32)
        inputs["lengths_kv"] = jnp.full(plan.batch, problem.seq_kv, jnp.int32)
    types = {name: jax.ShapeDtypeStruct(*result_type(name, arrays)) for name in step.results}
    has_residual = types.pop("lse_residual", None)

    fields = {"backend": "fused", **plan.options._asdict()}
    operands: dict[str, Any] = inputs | types
    for role, array in operands.items():
        sizes, strides = _layout(array.shape)
        fields |= {f"{role}.dtype": array.dtype, f"{role}.sizes": sizes, f"{role}.strides": strides}
    try:
        results = call_backend(problem, device, fields, inputs, types)
    except part("fused").BuildError as error:
        raise PlanError(f"cuDNN could not build a plan: {error}") from None
    return results | ({"lse_residual": jnp.zeros_like(results["lse"])} if has_residual else {})


def _layout(shape: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Sizes and strides in cuDNN's order of axes: batch, heads, rows, columns."""
    order = (0, 2, 1, 3) if len(shape) == 4 else range(4)
    sizes = (*shape, 1, 1, 1)[:4]
    return tuple(sizes[i] for i in order), tuple(math.prod(sizes[i + 1 :]) for i in order)
