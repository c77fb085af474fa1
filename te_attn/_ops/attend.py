"""The way of every call: from its arguments, through the cache, to a plan.

A call whose key has been seen skips the checks: they would pass again, and pick the same tensors.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from te_attn._arguments.call import Checked
from te_attn._internals import (
    count_dispatch_modes,
    in_backward,
    in_forward_mode,
    is_jit_tracing,
)
from te_attn._operands import DIFFERENTIABLE, Operands
from te_attn._ops import cache, eager, higher_order, library, steps
from te_attn._ops.cache import entries, modes, read_key
from te_attn._ops.plan import Plan
from te_attn._ops.planning import is_shared, plan_forward
from te_attn._options import Options
from te_attn._selection.record import Record, warn_once

# The output, with its heads merged; its log-sum-exp, [batch, heads, seq] or [1, heads, tokens],
# which is differentiable under `return_lse`; and the max logit, [heads], if it is asked for.
Result = tuple[Tensor, Tensor, Tensor | None]

# Checks (scalars, tensors). It must depend on nothing else, and read no value of a tensor there.
Check = Callable[[Any, Any], Checked]


class _Entry(NamedTuple):
    pick: Callable[[list[Any]], Sequence[Any]]  # the operands, from the tensors that the key found
    steps: list[steps.Step]
    warnings: list[str]
    plan: Plan
    needs_grad: bool


def attend(
    check: Check, scalars: Any, tensors: Any, key_axis: int, record: Record | None
) -> Result:
    """`tensors` starts with q, k and v, and `key_axis` is probably the axis of k's length."""
    if is_dynamo_compiling():
        return _attend_anew(check(scalars, tensors), cache.NO_KEY, None, key_axis, record)
    key, found = read_key(modes(check), scalars, tensors, key_axis)
    entry = entries.get(key) or entries.get(key[0])
    if entry is None:
        return _attend_anew(check(scalars, tensors), key, found, key_axis, record)
    pick, needed, warnings, plan, needs_grad = entry
    if warnings:
        warn_once(warnings, record)
    return _run(
        plan, steps.take(needed, pick(found)) if needed else pick(found), needs_grad, record
    )


def attend_checked(operands: Operands, options: Options, record: Record | None = None) -> Result:
    """For callers that have built valid operands themselves."""
    return attend(_as_checked, options, operands, options.kv_format == "bshd", record)


def _as_checked(options: Options, operands: Operands) -> Checked:
    return Checked(operands, options, {}, [])


def prepared_operands(checked: Checked, record: Record | None) -> tuple[Operands, Options]:
    """For callers that change a call before `attend_checked`."""
    warn_once(checked.warnings, record)
    return steps.convert(checked)[0], checked.options


def _attend_anew(
    checked: Checked, key: cache.Key, found: Any, key_axis: int, record: Record | None
) -> Result:
    warn_once(checked.warnings, record)
    options = checked.options
    operands, needed = steps.convert(checked)
    if options.dropout and operands.seed is None:
        operands, needed = steps.extend(operands, needed, steps.seed_step(operands))
    if higher_order.is_transformed(operands):
        return _result(*higher_order.attend_transformed(operands, options, record))
    needs_grad, needs_bias_grad = gradient_needs(operands)
    if _needs_dispatcher(operands):
        return _result(*library.call_op(operands, options, needs_grad, needs_bias_grad, record))

    supplies = steps.eager_supplies(operands, options, needs_grad)
    operands, needed = steps.extend(operands, needed, supplies)
    plan = plan_forward(operands, options, needs_grad, needs_bias_grad)
    # The key does not say whether a tensor has a tangent, nor which call is being rerun.
    is_settled = not in_forward_mode() and not (options.dropout and in_backward())
    if found and plan.is_reusable and is_settled and (pick := _picker(checked.operands, found)):
        entry = _Entry(pick, needed, checked.warnings, plan, needs_grad)
        cache.remember(key, entry, is_shared(plan, key, key_axis, checked.operands))
    return _run(plan, operands, needs_grad, record)


def _run(plan: Plan, operands: Sequence[Any], needs_grad: bool, record: Record | None) -> Result:
    out, lse, _, row_max = eager.run_with_grad(plan, operands) if needs_grad else plan.run(operands)
    if record is not None:
        plan.report(record, operands)
    return (out, lse, None) if row_max is None else _result(out, lse, row_max)


def _result(out: Tensor, lse: Tensor, row_max: Tensor | None) -> Result:
    return out, lse, None if row_max is None else max_logit(row_max, out.dtype)


def max_logit(row_max: Tensor, dtype: torch.dtype) -> Tensor:
    """The largest of each head's row maxima."""
    if row_max.numel() == 0:
        return row_max.new_full((row_max.shape[1],), -math.inf, dtype=dtype)
    return row_max.amax((0, 2)).to(dtype)


def gradient_needs(operands: Operands) -> tuple[bool, bool]:
    """Whether any operand needs a gradient, and whether the bias does."""
    if not torch.is_grad_enabled():
        return False, False
    tensors = {name: getattr(operands, name) for name in DIFFERENTIABLE}
    needs = {name: x is not None and x.requires_grad for name, x in tensors.items()}
    return any(needs.values()), needs["bias"]


def _needs_dispatcher(operands: Operands) -> bool:
    """Whether something expects to see every op, or a tensor has no plain memory."""
    if torch.compiler.is_compiling() or count_dispatch_modes() or is_jit_tracing():
        return True
    return operands.q.is_meta or not cache.are_plain(operands)


def _picker(operands: Operands, found: list[Any]) -> Any:
    """None if the checks created a tensor, as they must then run for every call."""
    places = {id(tensor): place for place, tensor in enumerate(found)}
    if any(id(tensor) not in places for tensor in operands):
        return None
    return itemgetter(*[places[id(tensor)] for tensor in operands])
