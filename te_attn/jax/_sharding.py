"""Divides a pass among a mesh's devices by batch and head, and by sequence only for a ring."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from te_attn._version import __version__
from te_attn.jax._call import AXES, Arrays, Call, Pass, Ring, result_type, statistics_dtype
from te_attn.jax._internals import is_mapping_explicit_axis

Shapes = Mapping[str, tuple[int, ...]]


def _dimensions(name: str, shape: tuple[int, ...]) -> list[str]:
    """The batch axes are b0, b1 and so on. One that broadcasts is "." like any other."""
    names = [*(f"b{axis}" for axis in range(len(shape) - len(AXES[name]))), *AXES[name]]
    return ["." if size == 1 else each for each, size in zip(names, shape, strict=True)]


def _mesh_axes(entry: Any) -> tuple[str, ...]:
    """Those of one entry of a PartitionSpec."""
    return entry if isinstance(entry, tuple) else (entry,) * isinstance(entry, str)


def choose_specs(
    shapes: Shapes, given: Mapping[str, PartitionSpec], mesh: Any, ring: Ring | None
) -> dict[str, PartitionSpec]:
    """How to divide each array. It follows the `given` specs of q and k where they divide."""
    heads, kv_heads = shapes["q"][-2], shapes["k"][-2]
    sizes = dict(zip(_dimensions("q", shapes["q"]), shapes["q"][:-3], strict=False))
    sizes["h"] = heads if kv_heads == 1 else kv_heads
    divisions: dict[str, tuple[str, ...]] = {}
    if ring and not ring.is_manual:
        divisions["q"] = divisions["k"] = (ring.axis,)
    for name, spec in given.items():
        for dimension, entry in zip(_dimensions(name, shapes[name]), spec, strict=False):
            dimension = "h" if dimension == "g" else dimension
            if dimension == "." or dimension not in sizes or divisions.get(dimension):
                continue
            axes = [axis for axis in _mesh_axes(entry) if axis not in _used(divisions.values())]
            while sizes[dimension] % math.prod(mesh.shape[axis] for axis in axes):
                axes.pop()
            divisions[dimension] = tuple(axes)
    divisions["g"] = divisions.get("h", ())
    return {
        name: PartitionSpec(*(divisions.get(each) or None for each in _dimensions(name, shape)))
        for name, shape in shapes.items()
    }


def _used(spec: Iterable[Any]) -> set[str]:
    return {axis for entry in spec for axis in _mesh_axes(entry)}


def run_on_mesh(
    function: Callable[[Arrays, Call], Arrays], arrays: Arrays, call: Call, results: Iterable[str]
) -> Arrays:
    """Calls `function` with no explicit axis in its arrays' types, and restores them afterwards."""
    mesh, ring = mesh_of(arrays), call.ring
    if not mesh.explicit_axes:
        return function(arrays, call)
    given = {name: jax.typeof(arrays[name]).sharding.spec for name in ("q", "k")}
    shapes = {name: array.shape for name, array in arrays.items()}
    shapes |= {name: result_type(name, arrays)[0] for name in results}
    explicit_ring = ring if ring and ring.axis in mesh.explicit_axes else None
    specs = choose_specs(shapes, given, mesh, explicit_ring)
    in_specs, out_specs = ({name: specs[name] for name in each} for each in (arrays, results))

    with jax.sharding.use_abstract_mesh(mesh):
        arrays = jax.sharding.reshard(arrays, in_specs)
        # shard_map is better for exports and caches, but only if it can take every axis.
        if mesh.auto_axes or is_mapping_explicit_axis():
            found = jax.sharding.auto_axes(
                lambda arrays: function(arrays, call),
                axes=mesh.explicit_axes,
                out_sharding=out_specs,
            )(arrays)
        else:
            on_shard = call._replace(ring=ring and ring._replace(is_manual=True))
            found = jax.shard_map(
                lambda shards: function(shards, on_shard),
                in_specs=(in_specs,),
                out_specs=out_specs,
                axis_names=set(mesh.explicit_axes),
            )(arrays)
        return found | {"out": jax.sharding.reshard(found["out"], given["q"])}


def mesh_of(arrays: Arrays) -> Any:
    """The mesh that is set, or else the one in the arrays' types. It may be empty."""
    meshes = [jax.sharding.get_abstract_mesh()]
    meshes += [jax.typeof(array).sharding.mesh for array in arrays.values()]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def shard_automatically(
    step: Pass,
    arrays: Arrays,
    run_whole: Callable[[Arrays], Arrays],
    run_shard: Callable[[Arrays], Arrays],
) -> list[Array]:
    """Leaves the division to XLA, which calls back once it has propagated the shardings."""
    shapes = {name: array.shape for name, array in arrays.items()}
    shapes |= {name: result_type(name, arrays)[0] for name in step.results}

    @custom_partitioning
    def partitioned(_: Array, *values: Array) -> list[Array]:
        return step.list_results(run_whole(step.name_inputs(values)))

    def partition(mesh: Any, inputs: Any, _: Any) -> Any:
        named = step.name_inputs(each.sharding for each in inputs[1:])
        given = {name: named[name].spec for name in "qk" if isinstance(named[name], NamedSharding)}
        specs = choose_specs(shapes, given, mesh, step.call.ring)
        shardings = {name: NamedSharding(mesh, spec) for name, spec in specs.items()}

        def run(_: Array, *values: Array) -> list[Array]:
            # Under the caller's mesh, a shard's operations would get shardings of their own.
            with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
                found, divided = run_shard(step.name_inputs(values)), _used(specs["q"])
                return [_summed(found[name], divided - _used(specs[name])) for name in step.results]

        operands = (
            NamedSharding(mesh, PartitionSpec()),
            *(shardings[name] for name in step.inputs),
        )
        return mesh, run, [shardings[name] for name in step.results], operands

    rule, sizes = _propagation_rule(step, shapes)
    partitioned.def_partition(
        partition,
        infer_sharding_from_operands=lambda *given: partition(*given)[2],
        sharding_rule=rule,
        **sizes,
    )
    return partitioned(_digest(step), *(arrays[name] for name in step.inputs))


def _summed(gradient: Array, axes: set[str]) -> Array:
    """Each shard has only its part of the gradient of an operand that they share."""
    if not axes:
        return gradient
    wide = gradient.astype(statistics_dtype(gradient.dtype))
    return lax.psum(wide, tuple(sorted(axes))).astype(gradient.dtype)


def _propagation_rule(step: Pass, shapes: Shapes) -> tuple[str, dict[str, Any]]:
    """Shardy's, in its notation. Axes with the same factor are sharded alike."""
    heads, kv_heads = shapes["q"][-2], shapes["k"][-2]
    factors, sizes = {"h": "g"}, {}
    if 1 < kv_heads < heads:
        factors, sizes = {"h": "(g group)"}, {"group": heads // kv_heads}

    def notation(name: str) -> str:
        dimensions = enumerate(_dimensions(name, shapes[name]))
        return " ".join(f"{name}{i}" if d == "." else factors.get(d, d) for i, d in dimensions)

    inputs, results = (", ".join(map(notation, names)) for names in (step.inputs, step.results))
    return f"digest, {inputs} -> {results}", sizes


def _digest(step: Pass) -> np.ndarray:
    """The persistent cache is keyed before partitioning, and must tell passes apart by then."""
    settings = step.call.settings
    call = step.call._replace(settings=settings._replace(disabled=frozenset()))
    text = repr((__version__, call, step[1:3], sorted(step.varied), sorted(settings.disabled)))
    return np.frombuffer(hashlib.sha256(text.encode()).digest(), np.uint32)
