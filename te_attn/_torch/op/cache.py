"""The plan cache. Its key holds all that a call depends on but its tensors' addresses and values.

Nothing is listed by hand: the key is read from the very arguments that the checks are given, from
torch's modes and from the environment.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from te_attn._core import extension
from te_attn._core.operands import TABLE, Operands
from te_attn._core.selection.settings import override
from te_attn._torch import internals
from te_attn._torch.arguments.scores import PreparedBlockMask, PreparedMask
from te_attn._torch.op.plan import Plan
from te_attn._torch.selection import choices

MAX_ENTRIES = 2048
ORDINARY = (Tensor, torch.nn.Parameter)
_IS_LAZY = (Tensor.is_neg, internals.is_lazy_zero)
NO_KEY = (None, 0)

# `key[1]` is k's length. `key[0]` alone matches any strides, and any length with that highest bit.
Key = tuple[Any, ...]

entries = choices.plans


def _key_reader(saved_count: int) -> Callable[[Hashable, Any, Any, int], tuple[Key, Any]]:
    """csrc/bindings/cache_key.h describes the result."""
    if make := extension.part("key_reader"):
        holders = {kind: kind._open for kind in (PreparedMask, PreparedBlockMask)}
        return make(ORDINARY, _IS_LAZY, holders, saved_count)
    return lambda *_: (NO_KEY, None)


read_key = _key_reader(saved_count=0)
read_saved_key = _key_reader(saved_count=len(TABLE) + 1)  # the operands and the output


def modes(purpose: Hashable) -> Hashable:
    """`purpose`, with all the state of this thread that bears on a call."""
    in_backward = internals.graph_task() != -1
    return (
        purpose,
        is_grad_enabled(),
        internals.is_any_autocast_enabled() and tuple(map(_autocast_dtype, ("cuda", "cpu"))),
        internals.count_dispatch_modes(),
        internals.is_jit_tracing(),
        internals.is_under_torch_func(),
        internals.in_forward_mode(),
        in_backward,
        choices.current_override() if in_backward else override.get(),
        internals.is_deterministic(),
    )


def _autocast_dtype(kind: str) -> Hashable:
    return torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)


def remember(key: Key, entry: object, for_like_lengths: bool = False) -> None:
    if key[0] is None:
        return
    if len(entries) >= MAX_ENTRIES:
        entries.clear()
    entries[key[0] if for_like_lengths else key] = entry


def is_shared(plan: Plan, key: Key, key_axis: int, operands: Operands) -> bool:
    """Whether `key[0]` may find the plan: what it leaves open must be the key length alone."""
    if not plan.serves_like_lengths or key_axis != plan.options.key_axis():
        return False
    return key[1] == operands.k.shape[key_axis] and not any(
        tensor is not None and tensor.shape[-1:] == (key[1],) and not operand.per_key
        for tensor, (name, operand) in zip(operands, TABLE.items(), strict=True)
        if name not in ("q", "k", "v")
    )


def are_plain(tensors: Any) -> bool:
    """Whether each one's memory holds its values, so that a kernel can read it.

    That of a subclass may not, nor that of a batch under vmap, a lazy negation or a lazy zero.
    """
    return all(
        type(x) in ORDINARY and internals.has_storage(x) and not any(test(x) for test in _IS_LAZY)
        for x in tensors
        if x is not None
    )
