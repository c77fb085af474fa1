"""Finds the plan of a pass in the cache, or else describes the problem, selects and plans."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from te_attn._core.operands import Operands, pick_differentiable
from te_attn._core.options import Options
from te_attn._core.selection.selector import Selection, select
from te_attn._core.selection.settings import Settings
from te_attn._torch import devices
from te_attn._torch.internals import in_backward
from te_attn._torch.op import cache, layout, replay, saved
from te_attn._torch.op.autotune import awaits_tuning, tuned_choice
from te_attn._torch.op.describe import describe_problem
from te_attn._torch.op.plan import Plan, Tensors
from te_attn._torch.op.value_check import check_values
from te_attn._torch.selection.choices import choose, current_settings, holds_for_like_lengths

Needs = tuple[bool, bool]  # whether any operand needs a gradient, and whether the bias does


def plan_forward(operands: Operands, options: Options, needs: Needs, wants_lse: bool) -> Plan:
    is_rerun = bool(options.dropout) and in_backward()
    first_backend = replay.recall(operands, options) if is_rerun else None
    (needs_grad, _), key_axis = needs, options.key_axis()
    scalars = options, needs, wants_lse
    key, _ = cache.read_key(cache.modes(first_backend), scalars, operands, key_axis)
    if plan := cache.entries.get(key) or cache.entries.get(key[0]):
        return plan

    saved.check_storage(operands)
    settings, device = current_settings(options.backend), operands.q.device
    settings = settings._replace(forced=first_backend or settings.forced)
    inputs = layout.canonical(operands, options)
    problem = describe_problem(operands, options, needs, settings)
    if settings.check_values:
        check_values(problem, inputs)
    selection = choose(problem, device, settings)
    if tunes := settings.autotune and not settings.forced:
        selection = tuned_choice(selection, operands, options, settings)

    results = layout.result_specs(inputs, options, needs_grad)
    plan = Plan((selection, options, settings, device), results, "forward", wants_lse or needs_grad)
    plan.operand_count, plan.differentiable_count = (
        max(place + 1 for place, tensor in enumerate(tensors) if tensor is not None)
        for tensors in (operands, pick_differentiable(operands))
    )
    plan.needs_grad = needs_grad
    plan.is_reusable = not settings.check_values and not (tunes and awaits_tuning(selection))
    plan.serves_like_lengths = holds_for_like_lengths(selection, device, settings)
    plan.serves_like_lengths &= not options.packing
    plan.described = saved.describe(operands) + [spec and (*spec, device) for spec in results]
    if options.dropout:
        plan.after_run = replay.recorder(operands, options)
    if plan.is_reusable:
        cache.remember(key, plan, cache.is_shared(plan, key, key_axis, operands))
    return plan


def plan_backward(
    given: Tensors, options: Options, needs_bias_grad: bool, backend: str | None
) -> Plan:
    """`given` is the arguments of `Plan.run`, and `backend` the forward's if that is known."""
    operands, results, dout, dlse = given
    tensors: Any = (*operands, *results, dout, dlse)
    purpose = cache.modes((plan_backward, backend))
    key, _ = cache.read_saved_key(purpose, (options, needs_bias_grad), tensors, 0)
    if plan := cache.entries.get(key):
        return plan

    saved.check_storage(tensors)
    operands = Operands._make(operands)
    saved.check_dtypes(operands)
    settings, device = current_settings(options.backend), operands.q.device
    problem = describe_problem(operands, options, (True, needs_bias_grad), settings)
    if backend is None:
        selection = choose(problem, device, settings)
    else:
        forced = Settings(forced=backend if problem.dropout else None)
        selection = select(problem, devices.describe(device), forced)
        # A backend that was chosen for inference may have no such backward.
        if backend in selection.eligible:
            selection = replace(selection, backend=backend)
    plan = plan_gradients(selection, operands, options)
    cache.remember(key, plan)
    return plan


def plan_gradients(selection: Selection, operands: Operands, options: Options) -> Plan:
    """The backward of `selection`, not cached."""
    problem, settings = selection.problem, current_settings(options.backend)
    if problem.dropout or selection.uses_fp8:  # another backend would drop or round otherwise
        settings = settings._replace(forced=selection.backend)
    gradients = layout.gradient_specs(operands, options, problem.needs_bias_grad)
    return Plan((selection, options, settings, operands.q.device), gradients, "backward")
