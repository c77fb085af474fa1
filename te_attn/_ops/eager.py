"""The op for ordinary tensors outside any tracer, where host time counts."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from te_attn._backends.base import Inputs, Outputs
from te_attn._ops import layout, library
from te_attn._ops.execute import run_backward, run_forward
from te_attn._options import Options
from te_attn._selection.record import Record


def infer(
    stored: Inputs, options: Options, record: Record | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """A forward that no backward will follow."""
    inputs = layout.canonical(stored, options)
    merged, outputs = layout.allocate_outputs(inputs, options)
    selection = run_forward(inputs, options, outputs, False, False)
    if record is not None:
        record.latest = selection
    return merged, outputs.lse, outputs.row_max


class Attention(torch.autograd.Function):
    """Takes the call, then the first five of its flattened tensors, which are differentiable."""

    @staticmethod
    def forward(
        ctx: Any, call: tuple[Inputs, Options, Record | None], *differentiable: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        stored, options, record = call
        inputs = layout.canonical(stored, options)
        merged, outputs = layout.allocate_outputs(inputs, options)
        ctx.options = options
        ctx.selection = run_forward(inputs, options, outputs, True, ctx.needs_input_grad[4])
        if record is not None:
            record.latest = ctx.selection
        ctx.save_for_backward(merged, outputs.lse, outputs.lse_residual, *layout.flatten(stored))
        ctx.set_materialize_grads(False)
        if outputs.row_max is not None:
            ctx.mark_non_differentiable(outputs.row_max)
        return merged, outputs.lse, outputs.row_max

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None, _: None) -> Any:
        merged, lse, residual, *tensors = ctx.saved_tensors
        if (
            torch.is_grad_enabled()
            or torch._C._len_torch_dispatch_stack()
            or not _plain(dout, dlse)
        ):
            residual = lse.new_empty(0) if residual is None else residual
            results = (merged, lse, residual, library.as_choice(ctx.selection.backend))
            needed = ctx.needs_input_grad[1:]
            return None, *library.call_backward(tensors, ctx.options, needed, results, dout, dlse)
        stored, options, problem = layout.unflatten(tensors), ctx.options, ctx.selection.problem
        inputs = layout.canonical(stored, options)
        dout = torch.zeros_like(merged) if dout is None else dout
        dout = layout.split_heads(dout, inputs, options.q_format)
        outputs = Outputs(layout.split_heads(merged, inputs, options.q_format), lse, residual)
        whole, gradients = layout.allocate_gradients(stored, options, problem.needs_bias_grad)
        run_backward(
            ctx.selection.backend, problem, inputs, options, outputs, dout, dlse, gradients
        )
        return None, *whole


def _plain(*gradients: Tensor | None) -> bool:
    """Whether kernels can read these, which they cannot of a subclass or a batch under vmap."""
    return all(
        gradient is None or (type(gradient) is Tensor and torch._C._has_storage(gradient))
        for gradient in gradients
    )
