"""Attention as JAX's primitives, with their rules for differentiation, `vmap` and lowering.

The forward's derivative is `tangent_p`, a linear map whose transpose is the backward. So `grad`
runs the kernels. Forward mode, which lowers `tangent_p` itself, and second derivatives run jnp.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from te_attn.jax import _device_pass, _ring, _unfused
from te_attn.jax._call import BROADCAST, Arrays, Call, Pass, result_type
from te_attn.jax._internals import context_for_tracing, new_primitive
from te_attn.jax._selection import choose, describe_device, describe_problem
from te_attn.jax._sharding import shard_automatically

forward_p = new_primitive("te_attn_forward")
tangent_p = new_primitive("te_attn_tangent")
backward_p = new_primitive("te_attn_backward")
device_pass_p = new_primitive("te_attn_device_pass")  # a forward or backward, once it is sharded

_GRADIENTS = ("dq", "dk", "dv", "dbias", "dsink")


def forward(arrays: Arrays, call: Call, varied: frozenset[str] = frozenset()) -> Arrays:
    results = ["out", "lse"]
    results += ["lse_residual"] * (bool(varied) or "bias" in arrays)
    is_rounded = arrays["q"].dtype.itemsize == 2
    results += ["out_residual"] * (bool(varied) and call.options.precise and is_rounded)
    results += ["row_max"] * call.options.return_max_logit
    return _bind(forward_p, Pass(call, (), tuple(results), varied), arrays)


def _bind(primitive: Primitive, step: Pass, arrays: Arrays) -> Arrays:
    results = primitive.bind(*arrays.values(), step=step._replace(inputs=tuple(arrays)))
    return dict(zip(step.results, results, strict=True))


def _result_types(*types: Any, step: Pass) -> list[Any]:
    arrays = step.name_inputs(types)
    q = arrays["q"]  # all the operands vary over the same manual axes, and have no explicit ones
    unsharded = q.sharding.update(spec=jax.P())
    found = [result_type(name, arrays) for name in step.results]
    return [
        q.update(shape=s, dtype=dtype, weak_type=False, sharding=unsharded) for s, dtype in found
    ]


def _vmap(primitive: Primitive, values: Sequence[Array], axes: Sequence[Any], step: Pass) -> Any:
    """The new axis stays apart from the batch, since XLA could not shard the two once merged."""
    size = next(x.shape[axis] for x, axis in zip(values, axes, strict=True) if axis is not None)
    arrays = {}
    for name, x, axis in zip(step.inputs, values, axes, strict=True):
        may_be_shared = name in BROADCAST and f"d{name}" not in (*step.inputs, *step.results)
        if axis is not None:
            arrays[name] = jnp.moveaxis(x, axis, 0)
        else:
            arrays[name] = jnp.broadcast_to(x[None], (1 if may_be_shared else size, *x.shape))
    return step.list_results(_bind(primitive, step, arrays)), [0] * len(step.results)


def _nonzero(names: Sequence[str], tangents: Sequence[Any]) -> Arrays:
    pairs = zip(names, tangents, strict=True)
    return {n: x for n, x in pairs if type(x) is not ad.Zero and x.dtype != jax.dtypes.float0}


def _jvp_of_forward(values: Sequence[Array], tangents: Sequence[Any], *, step: Pass) -> Any:
    arrays, moving = step.name_inputs(values), _nonzero(step.inputs, tangents)
    if "slopes" in moving:
        raise ValueError("ALiBi's slopes have no gradient; pass them through lax.stop_gradient")
    varied = step.varied.union(moving)
    results = forward(arrays, step.call, varied)
    results = checkpoint_name(results, step.call.checkpoint_name)
    arrays |= {name: x for name, x in results.items() if name != "row_max"}
    arrays |= {f"d{name}": tangent for name, tangent in moving.items()}
    found = _bind(tangent_p, Pass(step.call, (), ("dout", "dlse"), varied), arrays)
    zeros = {name: ad.Zero(jax.typeof(x).to_tangent_aval()) for name, x in results.items()}
    return step.list_results(results), [found.get(f"d{n}", zeros[n]) for n in step.results]


def _transpose_of_tangent(cotangents: Sequence[Any], *values: Any, step: Pass) -> list[Any]:
    given = step.name_inputs(values)
    arrays = {name: x for name, x in given.items() if name not in _GRADIENTS}
    arrays |= _nonzero(step.results, cotangents) | {"dout": ad.instantiate_zeros(cotangents[0])}
    # The bias is the one operand whose gradient costs enough to leave out.
    wanted = [n for n in _GRADIENTS if n[1:] in arrays and (n != "dbias" or n in given)]
    gradients = _bind(backward_p, step._replace(results=tuple(wanted)), arrays)
    return [gradients[n] if ad.is_undefined_primal(x) else None for n, x in given.items()]


def _in_jnp(step: Pass, arrays: Arrays) -> Arrays:
    """A backward or a product with tangents, in operations that JAX can differentiate."""
    if step.call.ring:
        raise ValueError("ring attention has no forward mode and no second derivatives")
    problem = replace(describe_problem(step, arrays), higher_order=True)
    choose(problem, describe_device(jax.default_backend()), step.call.settings)
    if step.is_backward:
        return _unfused.run(step, arrays)
    tangents = {name[1:]: arrays[name] for name in _GRADIENTS if name in arrays}
    operands = {name: arrays[name] for name in tangents}
    _, found = jax.jvp(lambda moved: _unfused.run(step, arrays | moved), (operands,), (tangents,))
    return {"dout": found["out"], "dlse": found["lse"]}


def _jvp_in_jnp(values: Sequence[Array], tangents: Sequence[Any], *, step: Pass) -> Any:
    arrays, moving = step.name_inputs(values), _nonzero(step.inputs, tangents)
    operands = {name: arrays[name] for name in moving}
    return jax.jvp(
        lambda moved: step.list_results(_in_jnp(step, arrays | moved)), (operands,), (moving,)
    )


def _across_devices(step: Pass, arrays: Arrays) -> Arrays:
    ring, block = step.call.ring, step._replace(call=step.call._replace(ring=None))
    if ring and ring.is_manual:  # other axes of the mesh may still be automatic
        primitive = backward_p if step.is_backward else forward_p
        return _ring.run(block, ring, partial(_bind, primitive), arrays)
    on_device = partial(_bind, device_pass_p)
    run_whole = partial(on_device, block)
    run_shard = partial(_ring.run, block, ring, on_device) if ring else run_whole
    results = shard_automatically(step, arrays, run_whole, run_shard)
    return dict(zip(step.results, results, strict=True))


def _lowering(function: Callable[[Pass, Arrays], Arrays]) -> Any:
    def lower(context: Any, *values: Any, step: Pass) -> Any:
        def run(*arrays: Array) -> list[Array]:
            return step.list_results(function(step, step.name_inputs(arrays)))

        return mlir.lower_fun(run, multiple_results=True)(context_for_tracing(context), *values)

    return lower


def _lower_for_other_platform(context: Any, *values: Any, step: Pass) -> Any:
    platform = (context.platforms or context.module_context.platforms)[0]
    return _lowering(partial(_device_pass.run, platform=platform))(context, *values, step=step)


for _primitive in (forward_p, tangent_p, backward_p, device_pass_p):
    _primitive.def_abstract_eval(_result_types)
    batching.primitive_batchers[_primitive] = partial(_vmap, _primitive)
ad.primitive_jvps[forward_p] = _jvp_of_forward
ad.primitive_jvps[tangent_p] = ad.primitive_jvps[backward_p] = _jvp_in_jnp
ad.primitive_transposes[tangent_p] = _transpose_of_tangent

mlir.register_lowering(forward_p, _lowering(_across_devices))
mlir.register_lowering(backward_p, _lowering(_across_devices))
mlir.register_lowering(tangent_p, _lowering(_in_jnp))
mlir.register_lowering(device_pass_p, _lower_for_other_platform)
for _platform in ("cpu", "cuda"):
    _rule = _lowering(partial(_device_pass.run, platform=_platform))
    mlir.register_lowering(device_pass_p, _rule, platform=_platform)
