"""Guards a backward against saved tensors whose `.data` or storage has been replaced."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from te_attn._ops.layout import FLAT_NAMES

_NAMES = (*FLAT_NAMES, "out", "lse", "lse_residual")


def describe_saved(tensors: Sequence[Any]) -> list[Any]:
    return [None if x is None else (x.dtype, x.shape, x.device) for x in tensors]


def check_saved(tensors: Sequence[Any], described: Sequence[Any]) -> None:
    for name, now, before in zip(_NAMES, describe_saved(tensors), described, strict=False):
        if now != before:
            raise RuntimeError(
                f"attention's saved {name} was {before} in the forward, and is {now} in the "
                "backward; expected its data not to be replaced between the two"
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
