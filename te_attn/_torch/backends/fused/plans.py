"""Builds, caches and runs cuDNN plans."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from te_attn._core import extension
from te_attn._core.capabilities import PlanError
from te_attn._core.rules.fused_geometry import Geometry

MOST_PLANS = 256

QUERY_ROLES = ("q", "out", "dout", "dq")
KEY_ROLES = ("k", "v", "dk", "dv")
STATISTIC_ROLES = ("lse", "row_max", "row_sum")

Axes = tuple[int, ...]


class Operand(NamedTuple):
    """`Operand` in csrc/fused/plan.h."""

    role: str
    dtype: str
    sizes: Axes
    strides: Axes


def run_plan(geometry: Geometry, tensors: dict[str, Tensor], stream: int) -> None:
    """Run the graph that takes these tensors, named by their roles."""
    device = tensors["q"].device
    layouts = tuple(_layout(geometry, role, tensor) for role, tensor in tensors.items())
    plan = build_plan(device.index, geometry, tuple(tensors), layouts)
    workspace = torch.empty(plan.workspace_bytes, dtype=torch.uint8, device=device)
    plan.run([tensor.data_ptr() for tensor in tensors.values()], workspace.data_ptr(), stream)


def row_stride(tensor: Tensor) -> int:
    """The step between tokens when [batch, rows, heads, d] is read as one packed buffer."""
    batch, rows, heads, width = tensor.shape
    if rows > 1:
        return tensor.stride(1)
    return tensor.stride(0) if batch > 1 else heads * width


def _layout(geometry: Geometry, role: str, tensor: Tensor) -> Any:
    """What a plan fixes about a tensor, beyond the geometry."""
    if role in QUERY_ROLES or role in KEY_ROLES:
        if geometry.ragged:
            return 0, row_stride(tensor), tensor.stride(2)
        return tensor.stride()[:3]
    if role in ("bias", "dbias", "slopes"):
        return str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), tensor.stride()
    return None


@lru_cache(maxsize=MOST_PLANS)
def build_plan(device: int, geometry: Geometry, roles: tuple[str, ...], layouts: Any) -> Any:
    """Build on the current device; `device` only keeps the plans of different GPUs apart."""
    operands = [_operand(geometry, *pair) for pair in zip(roles, layouts, strict=True)]
    fused = extension.part("fused")
    try:
        return fused.Plan(operands, geometry.options)
    except fused.BuildError as error:
        raise PlanError(f"cuDNN could not build a plan: {_first_reason(str(error))}") from None


def _first_reason(log: str) -> str:
    """cuDNN lists each engine's whole call stack, innermost cause first."""
    found = re.search(r"Reason: (.*?)(?: at: .*)?$", log, re.MULTILINE)
    return found[1] if found else log


def _operand(geometry: Geometry, role: str, layout: Any) -> Operand:
    if role in QUERY_ROLES or role in KEY_ROLES:
        return _rows_operand(geometry, role, layout)
    if layout is not None:
        return Operand(role, *layout)
    heads, rows = geometry.heads, geometry.seq_q
    if role in STATISTIC_ROLES:
        strides = (heads * rows, 1, heads, 1) if geometry.ragged else (heads * rows, rows, 1, 1)
        return Operand(role, "float32", (geometry.batch, heads, rows, 1), strides)
    if role == "sink":
        return Operand(role, "float32", (1, heads, 1, 1), (heads, 1, 1, 1))
    if role.startswith("lengths"):
        return Operand(role, "int32", (geometry.batch, 1, 1, 1), (1, 1, 1, 1))
    count = geometry.batch + 1 if role.endswith("offsets") else 1  # else the seed or its counter
    return Operand(role, "int64", (count, 1, 1, 1), (1, 1, 1, 1))


def _rows_operand(geometry: Geometry, role: str, strides: Axes) -> Operand:
    of_keys = role in KEY_ROLES
    rows = geometry.seq_kv if of_keys else geometry.seq_q
    heads = geometry.kv_heads if of_keys else geometry.heads
    width = geometry.head_qk if role in ("q", "k", "dq", "dk") else geometry.head_v
    batch_step, row_step, head_step = strides
    # torch gives an axis of size 1 any stride, while cuDNN checks it like the others.
    if heads == 1:
        head_step = width
    if rows == 1 and not geometry.ragged:
        row_step = heads * head_step
    if geometry.batch == 1 or geometry.ragged:
        batch_step = max(rows * row_step, heads * head_step)
    sizes = (geometry.batch, heads, rows, width)
    return Operand(role, geometry.dtype, sizes, (batch_step, head_step, row_step, 1))
