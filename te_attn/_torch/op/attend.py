"""The way of every call: from its arguments, through the cache, to a plan.

A call whose key has been seen skips the checks: they would pass again, and pick the same tensors.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from te_attn._core.operands import DIFFERENTIABLE, Operands
from te_attn._core.options import Options
from te_attn._torch import internals
from te_attn._torch.arguments.call import Checked
from te_attn._torch.op import cache, eager, higher_order, layout, library, steps
from te_attn._torch.op.cache import NO_KEY, entries, modes, read_key
from te_attn._torch.op.plan import Plan
from te_attn._torch.op.planning import Needs, plan_forward
from te_attn._torch.selection.record import Record, warn_once
from te_attn._torch.symbolic import Traced, find_tracer

# The output, with its heads merged; under `return_lse`, its log-sum-exp, [batch, heads, seq] or
# [1, heads, tokens]; and the max logit, [heads], if it is asked for.
Result = tuple[Tensor, Any, Tensor | None]

# Checks (scalars, tensors). It must depend on nothing else, and read no value of a tensor there.
Check = Callable[[Any, Any], Checked]


def attend(
    check: Check, scalars: Any, tensors: Any, key_axis: int, record: Record | None
) -> Result:
    """`tensors` starts with q, k and v, and `key_axis` is probably the axis of k's length."""
    if is_dynamo_compiling():
        return _attend_anew(check(scalars, tensors), NO_KEY, None, key_axis, record)
    key, found = read_key(modes(check), scalars, tensors, key_axis)
    if (entry := entries.get(key) or entries.get(key[0])) is None:
        if isinstance(tensors, dict) and (tracer := find_tracer(tensors.values())):
            raise Traced(tracer)
        return _attend_anew(check(scalars, tensors), key, found, key_axis, record)
    pick, needed, warnings, plan = entry
    if warnings:
        warn_once(warnings, record)
    return _run(plan, steps.take(needed, pick(found)) if needed else pick(found), record)


def check_only(
    check: Check, scalars: Any, tensors: Any, record: Record | None
) -> tuple[Operands, Options]:
    """The first half of `attend`, for callers that change a call and then `attend_checked`."""
    key, found = NO_KEY, None
    if not is_dynamo_compiling():
        key, found = read_key(modes((check_only, check)), scalars, tensors, 0)
    if found and (entry := entries.get(key)):
        pick, needed, warnings, options = entry
        operands = Operands._make(steps.take(needed, pick(found)))
    else:
        checked = check(scalars, tensors)
        if _has_dtensor(checked.operands):
            raise TypeError(
                "DTensors cannot be used with inference_params, policies, a cp_group or an RNG "
                "tracker; expected their local tensors"
            )
        operands, needed = steps.convert(checked)
        warnings, options = checked.warnings, checked.options
        if found and (pick := _picker(checked.operands, found)):
            cache.remember(key, (pick, needed, warnings, options))
    warn_once(warnings, record)
    return operands, options


def attend_checked(operands: Operands, options: Options, record: Record | None = None) -> Result:
    """For callers that have built valid operands themselves."""
    return attend(Checked, options, operands, options.key_axis(), record)


def _attend_anew(checked: Checked, key: Any, found: Any, key_axis: int, record: Any) -> Result:
    warn_once(checked.warnings, record)
    (operands, conversions), options = steps.convert(checked), checked.options
    if _has_dtensor(operands):
        from te_attn._torch.op.distributed import attend_distributed  # slow to import

        return attend_distributed(attend_checked, operands, options, record)
    needs = gradient_needs(operands)
    if options.score_function:
        options = library.with_captured_gradients(options, wanted_gradients(operands))
    is_transformed = higher_order.is_transformed(operands)
    if layout.e4m3_inputs(operands) and (is_transformed or any(needs)):
        raise ValueError(
            "a call with float8_e4m3fn inputs has no derivatives; expected it under torch.no_grad()"
            ", and outside torch.func. To train with 8-bit products, pass 16 bits and fp8=True"
        )
    is_eager = not is_transformed and not _needs_dispatcher(operands)
    supplies = steps.supplies(operands, options, is_eager, any(needs))
    operands = Operands(*steps.take(supplies, operands))
    if not is_eager:
        run = higher_order.attend_transformed if is_transformed else library.call_op
        out, lse, row_max = run(operands, options, needs, record)
        return out, lse, max_logit(row_max, out.dtype) if options.return_max_logit else None

    plan = plan_forward(operands, options, needs, options.return_lse)
    # The key does not say whether a tensor has a tangent, nor which call is being rerun.
    is_open = internals.in_forward_mode() or (options.dropout and internals.in_backward())
    if found and plan.is_reusable and not is_open and (pick := _picker(checked.operands, found)):
        entry = pick, conversions + supplies, checked.warnings, plan
        cache.remember(key, entry, cache.is_shared(plan, key, key_axis, checked.operands))
    return _run(plan, operands, record)


def _run(plan: Plan, operands: Sequence[Any], record: Record | None) -> Result:
    out, lse, _, row_max, _ = eager.run(plan, operands) if plan.needs_grad else plan.run(operands)
    if record is not None:
        plan.report(record, operands)
    return out, lse, None if row_max is None else max_logit(row_max, out.dtype)


def max_logit(row_max: Tensor, dtype: torch.dtype) -> Tensor:
    """The largest of each head's row maxima."""
    if row_max.numel() == 0:
        return row_max.new_full((row_max.shape[1],), -math.inf, dtype=dtype)
    return row_max.amax((0, 2)).to(dtype)


def gradient_needs(operands: Operands) -> Needs:
    wanted = wanted_gradients(operands)
    return any(wanted.values()), wanted["bias"]


def wanted_gradients(operands: Operands) -> dict[str, bool]:
    tensors = [getattr(operands, name) for name in DIFFERENTIABLE]
    wanted = [torch.is_grad_enabled() and x is not None and x.requires_grad for x in tensors]
    return dict(zip(DIFFERENTIABLE, wanted, strict=True))


def _has_dtensor(tensors: Sequence[Any]) -> bool:
    return any(hasattr(tensor, "device_mesh") for tensor in tensors)


def _needs_dispatcher(operands: Operands) -> bool:
    """Whether something expects to see every op, or a tensor has no plain memory."""
    if torch.compiler.is_compiling() or internals.count_dispatch_modes():
        return True
    return internals.is_jit_tracing() or operands.q.is_meta or not cache.are_plain(operands)


def _picker(operands: Operands, found: list[Any]) -> Any:
    """Picks the operands from a key's tensors. None if the checks had to create one."""
    places = {id(tensor): place for place, tensor in enumerate(found)}
    if any(id(tensor) not in places for tensor in operands):
        return None
    return itemgetter(*[places[id(tensor)] for tensor in operands])
