"""Every name of JAX that is private, or that differs between its releases."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import jax
from jax._src import core, dispatch
from jax.extend.core import Primitive
from jax.interpreters import mlir


def new_primitive(name: str) -> Primitive:
    """It runs eagerly by compiling itself, and its lowering may use `custom_partitioning`."""
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(partial(dispatch.apply_primitive, primitive))
    dispatch.prim_requires_devices_during_lowering.add(primitive)
    return primitive


def varying_axes(array: Any) -> frozenset[str]:
    """The manual axes of the mesh along which an array's value may differ."""
    kind: Any = jax.typeof(array)
    return kind.manual_axis_type.varying if hasattr(kind, "manual_axis_type") else kind.vma


def is_mapping_explicit_axis() -> bool:
    """Whether an enclosing `vmap` maps an axis that is explicitly sharded."""
    return bool(core.get_axis_env().explicit_mesh_axis_names)


def context_for_tracing(context: Any) -> Any:
    """A lowering rule's context, with the mesh moved out of the types and to the partitioner.

    JAX tells the partitioner of a mesh only if one of the program's own arguments names it.
    """
    module, mesh = context.module_context, context.avals_in[0].sharding.mesh
    axes = module.axis_context
    mesh = jax.sharding.get_abstract_mesh() if mesh.empty else mesh
    is_unnamed = isinstance(axes, mlir.ShardingContext) and axes.abstract_mesh is None
    if is_unnamed and mesh.size == axes.num_devices:
        module = module.replace(axis_context=replace(axes, abstract_mesh=mesh))
    types = [core.ShapedArray(each.shape, each.dtype) for each in context.avals_in]
    return context.replace(module_context=module, avals_in=types)
