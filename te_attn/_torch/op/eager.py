"""Autograd for ordinary tensors outside any tracer, where host time counts."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from te_attn._core.operands import DIFFERENTIABLE, Operands, pick_differentiable
from te_attn._core.selection.selector import FORCED
from te_attn._torch.internals import bare_apply, count_dispatch_modes
from te_attn._torch.op import cache, library, saved
from te_attn._torch.op.plan import Plan, Tensors
from te_attn._torch.op.planning import plan_gradients

_ABSENT = tuple(Operands())


def run(plan: Plan, operands: Tensors) -> list[Any]:
    call: list[Any] = [plan, operands]
    _apply(call, *pick_differentiable(operands)[: plan.differentiable_count])
    return call


class _Attention(torch.autograd.Function):
    """Takes the plan and its operands as a list, and then the differentiable operands.

    The forward leaves all its results in that list. It returns only those that need a gradient, as
    autograd spends time on each result. For that reason it is also spared trailing Nones.
    """

    @staticmethod
    def forward(ctx: Any, call: list[Any], *differentiable: Tensor | None) -> Any:
        plan, operands = call
        out, lse, residual, _, out_residual = call[:] = plan.run(operands)
        ctx.call = plan, plan.selection
        # A checkpoint's rerun that has lost its `autocast` then saves too few, and torch raises.
        mark = lse if plan.selection.uses_fp8 else None
        given = operands[: plan.operand_count]
        ctx.save_for_backward(*given, out, lse, residual, None, out_residual, mark)
        if not plan.options.return_lse:
            return out
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None = None) -> Any:
        tensors, (forward, selection) = ctx.saved_tensors, ctx.call
        count = forward.operand_count
        operands, results = tensors[:count] + _ABSENT[count:], tensors[count:-1]
        tensors = operands + results
        dlse = None if dlse is None else dlse.contiguous()
        is_watched = torch.is_grad_enabled() or count_dispatch_modes()
        purpose = forward, selection.backend, is_watched  # the forward's plan holds its modes
        key, _ = cache.read_saved_key(purpose, (), (*tensors, dout, dlse), 0)
        if plan := cache.entries.get(key):
            return None, *plan.run(operands, results, dout, dlse)

        saved.check_unchanged(tensors, forward.described)
        operands, options = Operands._make(operands), forward.options
        if selection.reason == FORCED:  # autograd's threads may not see use_backend
            options = options._replace(backend=selection.backend)
        if dout is None or is_watched or not cache.are_plain((dout, dlse)):
            wanted = dict(zip(DIFFERENTIABLE, ctx.needs_input_grad[1:], strict=False))
            out, lse, residual, _, out_residual = results
            choice = library.as_choice(selection.backend)
            given = out, lse, residual, choice, out_residual, dout, dlse
            return None, *library.differentiate(operands, options, wanted, given).values()
        saved.check_storage(tensors)
        plan = plan_gradients(selection, operands, options)
        cache.remember(key, plan)
        return None, *plan.run(operands, results, dout, dlse)


_apply = bare_apply(_Attention)
