"""Guards the kernels against tensors whose `.data` or storage has been replaced."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from te_attn._core.operands import TABLE, Operands, Results
from te_attn._torch.op.layout import dtype_for

_NAMES = (*TABLE, *Results._fields)


def describe(tensors: Sequence[Any]) -> list[Any]:
    return [None if x is None else (tuple(x.shape), x.dtype, x.device) for x in tensors]


def check_unchanged(tensors: Sequence[Any], described: Sequence[Any]) -> None:
    """`tensors` is the operands and then the results, with None for any that was not saved."""
    for name, now, before in zip(_NAMES, describe(tensors), described, strict=False):
        if now is not None and now != before:
            raise _changed(name, before, now)


def check_dtypes(operands: Operands) -> None:
    """All that can be checked where a compiled graph has saved the operands."""
    for (name, operand), tensor in zip(TABLE.items(), operands, strict=True):
        if tensor is not None and tensor.dtype != (dtype := dtype_for(operand, tensor, operands.q)):
            raise _changed(name, dtype, tensor.dtype)


def _changed(name: str, before: object, now: object) -> RuntimeError:
    return RuntimeError(
        f"attention's saved {name} was {before} in the forward, and is {now} in the backward; "
        "expected its data not to be replaced between the two"
    )


def check_storage(tensors: Sequence[Any]) -> None:
    for name, tensor in zip(_NAMES, tensors, strict=False):
        if tensor is None or not tensor.numel():
            continue
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        last = tensor.storage_offset() + sum((size - 1) * stride for size, stride in steps)
        if tensor.untyped_storage().nbytes() <= last * tensor.element_size():
            raise RuntimeError(
                f"the storage of attention's {name} has been freed; expected it to hold its values"
            )
