"""The plan cache. Its key holds all that a call depends on but its tensors' addresses and values.

Nothing is listed by hand: the key is read from the very arguments that the checks are given, from
torch's modes and from the environment.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from te_attn import _extension
from te_attn._arguments.scores import PreparedMask
from te_attn._internals import (
    count_dispatch_modes,
    has_storage,
    in_backward,
    in_forward_mode,
    is_any_autocast_enabled,
    is_jit_tracing,
    is_lazy_zero,
    is_under_torch_func,
)
from te_attn._operands import TABLE, Operands
from te_attn._options import Options
from te_attn._selection import cache as selections
from te_attn._selection.settings import current_override

MAX_ENTRIES = 2048
ORDINARY = (Tensor, torch.nn.Parameter)
NO_KEY = (None, 0)

# Its first item alone is the key of every call whose key length has the same highest bit.
Key = tuple[Any, ...]

entries: dict[Hashable, Any] = {}
selections.dependents.append(entries)


def _key_reader(checks_storage: bool) -> Callable[[Hashable, Any, Any, int], tuple[Key, Any]]:
    """csrc/bindings/cache_key.h describes the result."""
    if make := _extension.part("key_reader"):
        holders = {PreparedMask: PreparedMask._open}
        return make(ORDINARY, (Tensor.is_neg, is_lazy_zero), holders, checks_storage)
    return lambda *_: (NO_KEY, None)


read_key = _key_reader(checks_storage=False)
read_saved_key = _key_reader(checks_storage=True)


def modes(purpose: Hashable) -> Hashable:
    """`purpose`, with all the state of this thread that bears on a call."""
    return (
        purpose,
        torch.is_grad_enabled(),
        is_any_autocast_enabled() and _autocast_dtypes(),
        count_dispatch_modes(),
        is_jit_tracing(),
        is_under_torch_func(),
        in_forward_mode(),
        in_backward(),
        current_override(),
        torch.are_deterministic_algorithms_enabled(),
    )


def _autocast_dtypes() -> Hashable:
    return (
        torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
        torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu"),
    )


def remember(key: Key, entry: object, for_like_lengths: bool = False) -> None:
    if key[0] is None:
        return
    if len(entries) >= MAX_ENTRIES:
        entries.clear()
    entries[key[0] if for_like_lengths else key] = entry


def frees_only_key_length(key: Key, key_axis: int, operands: Operands, options: Options) -> bool:
    """Whether the sizes that `key[0]` leaves open are the key length, and none that equals it."""
    if key_axis != (options.kv_format == "bshd") or key[1] != operands.k.shape[key_axis]:
        return False
    return not any(
        tensor is not None and tensor.shape[-1:] == (key[1],) and not operand.per_key
        for tensor, (name, operand) in zip(operands, TABLE.items(), strict=True)
        if name not in ("q", "k", "v")
    )


def are_plain(tensors: Any) -> bool:
    """Whether each one's memory holds its values, so that a kernel can read it.

    That of a subclass may not, nor that of a batch under vmap, a lazy negation or a lazy zero.
    """
    return all(
        tensor is None
        or (
            type(tensor) in ORDINARY
            and has_storage(tensor)
            and not (tensor.is_neg() or is_lazy_zero(tensor))
        )
        for tensor in tensors
    )
