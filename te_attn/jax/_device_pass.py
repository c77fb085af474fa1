"""Runs a pass on one device's arrays. Only here are the platform and the real sizes known."""

from __future__ import annotations

import math
import warnings

import jax.numpy as jnp
from jax import lax

from te_attn._core.capabilities import PlanError
from te_attn.jax import _flash, _fused, _unfused
from te_attn.jax._call import BROADCAST, Arrays, Pass, batch_shape, result_type, statistics_dtype
from te_attn.jax._selection import choose, describe_device, describe_problem

_KERNELS = {"flash": _flash.run, "fused": _fused.run}


def run(step: Pass, arrays: Arrays, platform: str) -> Arrays:
    if not _is_one_launch(step, arrays):
        return _run_for_each_of_first_axis(step, arrays, platform)
    problem, device = describe_problem(step, arrays), describe_device(platform)
    settings = step.call.settings
    while (backend := choose(problem, device, settings)) != "unfused":
        try:
            results = _KERNELS[backend](step, _merge_batch_axes(arrays), problem, device)
        except PlanError as error:
            reason = f"it failed to plan this call: {error}"
            settings = settings._replace(failures=(*settings.failures, (backend, reason)))
            if not settings.forced:
                warnings.warn(f"te_attn is not using {backend}, as {reason}", stacklevel=1)
        else:
            return {name: x.reshape(result_type(name, arrays)[0]) for name, x in results.items()}
    return _unfused.run(step, arrays)


def _is_one_launch(step: Pass, arrays: Arrays) -> bool:
    """A launch has one batch axis, one seed and one sink for each head."""
    batch = batch_shape("q", arrays["q"])
    if len(batch) == 1 or 0 in batch:
        return True
    shapes = {name: batch_shape(name, arrays[name]) for name in BROADCAST & arrays.keys()}
    if "seed" in shapes and not step.call.shares_dropout:
        return False
    return all(
        math.prod(shape) == 1 or (shape == batch and name not in ("seed", "sink"))
        for name, shape in shapes.items()
    )


def _merge_batch_axes(arrays: Arrays) -> Arrays:
    return {name: lax.collapse(x, 0, len(batch_shape(name, x))) for name, x in arrays.items()}


def _run_for_each_of_first_axis(step: Pass, arrays: Arrays, platform: str) -> Arrays:
    count = len(arrays["q"])
    mapped = {name: x for name, x in arrays.items() if len(x) == count}
    shared = {name: x[0] for name, x in arrays.items() if name not in mapped}
    summed = {f"d{name}": x for name, x in shared.items() if f"d{name}" in step.results}

    def run_one(sums: Arrays, own: Arrays) -> tuple[Arrays, Arrays]:
        results = run(step, shared | own, platform)
        return {name: x + results.pop(name).astype(x.dtype) for name, x in sums.items()}, results

    zeros = {name: jnp.zeros(x.shape, statistics_dtype(x.dtype)) for name, x in summed.items()}
    sums, results = lax.scan(run_one, zeros, mapped)
    return results | {name: x[None].astype(summed[name].dtype) for name, x in sums.items()}
