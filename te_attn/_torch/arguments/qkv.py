"""Checks the queries, keys and values."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from te_attn._core.options import Options
from te_attn._torch.arguments.scalars import integer, tensor

_AUTOCAST_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
E4M3 = torch.float8_e4m3fn
_DTYPES = (*_AUTOCAST_DTYPES, torch.float64, E4M3)
_AXES = {
    "sbhd": ("seq", "batch", "heads", "head size"),
    "bshd": ("batch", "seq", "heads", "head size"),
    "thd": ("tokens", "heads", "head size"),
}
_SEPARATE = ("query_layer", "key_layer", "value_layer")

Change = tuple[str, Callable[[Any], Tensor]]  # an operand's name, and a function of it


class Sizes(NamedTuple):
    """For thd, `batch` is 1 and the lengths count all tokens."""

    batch: int
    seq_q: int
    seq_kv: int
    heads: int
    kv_heads: int
    head_qk: int
    head_v: int


def read_qkv(
    q: Any, k: Any, v: Any, qkv: Any, kv: Any, packed_axis: Any, table: Any, options: Options
) -> tuple[Tensor, Any, Any, Sizes, Options]:
    """The three tensors, with None for those that packing replaces. `table` is the page table."""
    if qkv is None and kv is None:
        q = _first("query_layer", q)
        k, v = _like("key_layer", k, q), _like("value_layer", v, q)
        if (k.dtype == E4M3) != (v.dtype == E4M3):
            raise TypeError(f"value_layer is {v.dtype}; expected key_layer's dtype, {k.dtype}")
        k_shape, v_shape = k.shape, v.shape
        if table is not None:  # the shapes that they would have unpaged
            capacity = table.shape[1] * k.shape[1]
            rows = (capacity,) if options.q_format == "thd" else (table.shape[0], capacity)
            k_shape, v_shape = (*rows, *k_shape[2:]), (*rows, *v_shape[2:])
            options = options._replace(kv_format="paged")
        return q, k, v, _sizes(q.shape, k_shape, v_shape, _SEPARATE, options.q_format), options

    _check_packed_alone(q, k, v, qkv, kv)
    packed_axis = integer("qkv_interleave_dim", packed_axis, -sys.maxsize)
    if packed_axis not in (-3, -2):
        raise ValueError(f"qkv_interleave_dim is {packed_axis!r}; expected -3 or -2")
    if qkv is not None:
        names = ("qkv_layer", "qkv_layer", "qkv_layer")
        q = _first(names[0], qkv)
        q_shape = kv_shape = _unpacked_shape(names[0], q.shape, 3, packed_axis, options.q_format)
    else:
        names = ("query_layer", "kv_layer", "kv_layer")
        q = _first(names[0], q)
        k = _like(names[1], kv, q)
        q_shape = q.shape
        kv_shape = _unpacked_shape(names[1], k.shape, 2, packed_axis, options.q_format)
    options = options._replace(packing="kv" if qkv is None else "qkv", packed_axis=packed_axis)
    return q, k, None, _sizes(q_shape, kv_shape, kv_shape, names, options.q_format), options


def read_descales(
    q: Tensor, k: Tensor | None, sizes: Sizes, **descales: object
) -> dict[str, Tensor]:
    """Those that are given. `k` is None if q holds the keys and values."""
    checked = {}
    for name, value in descales.items():
        if value is None:
            continue
        descale = checked[name] = tensor(name, value, q.device)
        if (dtype := (q if name == "q_descale" or k is None else k).dtype) != E4M3:
            raise ValueError(f"{name} is given for an input of {dtype}; expected {E4M3}")
        if not descale.is_floating_point():
            raise TypeError(f"{name} is {descale.dtype}; expected torch.float32")
        pairs = zip((1, 1, *descale.shape)[-2:], (sizes.batch, sizes.kv_heads), strict=True)
        if descale.dim() > 2 or [size for size, full in pairs if size != 1 and size != full]:
            raise ValueError(
                f"{name} has shape {list(descale.shape)}; expected one that broadcasts to "
                f"[batch, kv_heads] = {[sizes.batch, sizes.kv_heads]}"
            )
    return checked


def autocast_changes(**tensors: Tensor | None) -> list[Change]:
    return [
        (name, partial(_cast, _autocast_dtype(value)))
        for name, value in tensors.items()
        if value is not None and _autocast_dtype(value) != value.dtype
    ]


def _cast(dtype: torch.dtype, value: Tensor) -> Tensor:
    return value.to(dtype)


def _autocast_dtype(value: Tensor) -> torch.dtype:
    kind = "cuda" if value.is_cuda else "cpu"
    if torch.is_autocast_enabled(kind) and value.dtype in _AUTOCAST_DTYPES and not value.is_meta:
        return torch.get_autocast_dtype(kind)
    return value.dtype


def _first(name: str, value: object) -> Tensor:
    q = tensor(name, value)
    if q.dtype not in _DTYPES:
        raise TypeError(
            f"{name} is {q.dtype}; expected float16, bfloat16, float32, float64 or float8_e4m3fn"
        )
    return q


def _like(name: str, value: object, q: Tensor) -> Tensor:
    checked = tensor(name, value, q.device)
    if (dtype := _autocast_dtype(checked)) not in (expected := _autocast_dtype(q), E4M3):
        raise TypeError(f"{name} is {dtype}; expected query_layer's dtype, {expected}")
    return checked


def _check_packed_alone(q: object, k: object, v: object, qkv: object, kv: object) -> None:
    replaced = {"key_layer": k, "value_layer": v}
    if qkv is not None:
        replaced = {"query_layer": q, "key_layer": k, "value_layer": v, "kv_layer": kv}
    for name, value in replaced.items():
        if value is not None:
            packed = "kv_layer" if qkv is None else "qkv_layer"
            raise ValueError(f"{name} is given with {packed}, which replaces it; expected None")


def _unpacked_shape(name: str, whole: Any, count: int, axis: int, tensor_format: str) -> Any:
    axes, shape = _AXES[tensor_format], tuple(whole)
    if len(shape) != len(axes) + 1 or shape[axis] != count:
        expected = ", ".join((*axes[: axis + 1], str(count), *axes[axis + 1 :]))
        raise ValueError(
            f"{name} has shape {list(shape)}; expected [{expected}] "
            f"for qkv_format {tensor_format!r} and qkv_interleave_dim {axis}"
        )
    return shape[:axis] + shape[axis + 1 :]


def _sizes(q: Any, k: Any, v: Any, names: tuple[str, str, str], tensor_format: str) -> Sizes:
    axes = _AXES[tensor_format]
    for name, shape in zip(names, (q, k, v), strict=True):
        if len(shape) != len(axes) or shape[-1] == 0 or shape[-2] == 0:
            raise ValueError(
                f"{name} has shape {list(shape)}; expected [{', '.join(axes)}] "
                f"for qkv_format {tensor_format!r}, with heads and a head size of at least 1"
            )
    if tensor_format == "thd":
        batch, kv_batch, seq_q, seq_kv = 1, 1, q[0], k[0]
    elif tensor_format == "bshd":
        batch, kv_batch, seq_q, seq_kv = q[0], k[0], q[1], k[1]
    else:
        batch, kv_batch, seq_q, seq_kv = q[1], k[1], q[0], k[0]
    if k[0] != v[0] or k[1] != v[1] or k[-2] != v[-2]:
        raise ValueError(
            f"{names[2]} has shape {list(v)}; "
            f"expected that of {names[1]}, {list(k)}, in all but the head size"
        )
    if kv_batch != batch:
        raise ValueError(
            f"{names[1]} has a batch of {kv_batch} in qkv_format {tensor_format!r}; "
            f"expected that of {names[0]}, {batch}"
        )
    if k[-1] != q[-1]:
        raise ValueError(f"{names[1]} has head size {k[-1]}; expected that of {names[0]}, {q[-1]}")
    if q[-2] % k[-2] != 0:
        raise ValueError(
            f"{names[1]} has {k[-2]} heads; expected a divisor of the {q[-2]} of {names[0]}"
        )
    return Sizes(batch, seq_q, seq_kv, q[-2], k[-2], q[-1], v[-1])
