"""The forward and backward passes of the fused backend."""

from __future__ import annotations

from functools import cache

import torch
from torch import Tensor

from te_attn._core import extension
from te_attn._core.operands import Gradients, Inputs, Outputs
from te_attn._core.problem import Problem
from te_attn._core.rules.fused import FusedCapabilities
from te_attn._core.rules.fused_geometry import has_bias_operand
from te_attn._torch.backends.base import Backend
from te_attn._torch.backends.fused.bias import add_bias, collect_bias_gradient
from te_attn._torch.backends.fused.call import CudnnCall
from te_attn._torch.warn import warn


class FusedBackend(FusedCapabilities, Backend):
    """cuDNN's fused attention. A plain dense problem is one cuDNN call and nothing else."""

    def forward(self, problem: Problem, inputs: Inputs, outputs: Outputs) -> None:
        if problem.dropout:
            _warn_of_dropout()
        call = CudnnCall(problem, inputs, backward=False)
        call.write("out", outputs.out)
        if inputs.sink is not None:
            call.tensors["sink"] = inputs.sink.clone(memory_format=torch.contiguous_format)
        biased = has_bias_operand(problem)
        peak = total = None
        if biased or outputs.row_max is not None:
            peak, total = call.statistic("row_max"), call.statistic("row_sum")
        elif _guards_statistics(call):
            peak = call.statistic("lse")
        else:
            call.tensors["lse"] = outputs.lse
        call.locate_rows()
        if biased:
            add_bias(call)
        call.fill_copies()
        call.run()
        if peak is not None:
            sink = call.tensors.get("sink")
            call.guards.finish_forward(
                peak, total, call.shifts, call.q_states, sink, outputs, call.stream
            )

    def backward(
        self,
        problem: Problem,
        inputs: Inputs,
        outputs: Outputs,
        dout: Tensor,
        dlse: Tensor | None,
        gradients: Gradients,
    ) -> None:
        if dlse is not None:
            raise ValueError("the fused backend cannot take a gradient of the log-sum-exp")
        call = CudnnCall(problem, inputs, backward=True)
        call.read("out", outputs.out)
        # cuDNN takes lse alone. Every gradient is linear in a row of dout, so dividing that row by
        # exp(residual) corrects the probabilities.
        call.read("dout", dout, outputs.lse_residual)
        for role in ("dq", "dk", "dv"):
            call.write(role, getattr(gradients, role))
        if call.geometry.ragged:  # cuDNN finds a sequence's dq through the offsets of q
            call.share_layout("q", "dq")
            call.share_layout("out", "dout")
        biased = has_bias_operand(problem)
        guarded = biased or gradients.dsink is not None or _guards_statistics(call)
        if guarded:
            call.statistic("lse")
        else:
            call.tensors["lse"] = outputs.lse.contiguous()
        call.locate_rows()
        if biased:
            add_bias(call, backward=True, with_gradient=gradients.dbias is not None)
        call.fill_copies()
        if guarded:
            _prepare_statistics(call, outputs, gradients.dsink)
        call.run()
        if call.q_states is not None:
            call.guards.clear_dead_rows(gradients.dq, call.q_states, call.stream)
            call.guards.clear_dead_rows(gradients.dk, call.kv_states, call.stream)
            call.guards.clear_dead_rows(gradients.dv, call.kv_states, call.stream)
        if gradients.dbias is not None:
            collect_bias_gradient(call, gradients.dbias)


@cache
def _warn_of_dropout() -> None:
    warn(
        "the fused backend's dropout is cuDNN's, which (in release 9.19 on Hopper) drops the same "
        "keys in four of every eight query rows; flash drops each score independently"
    )


def _guards_statistics(call: CudnnCall) -> bool:
    return call.geometry.ragged or call.q_states is not None


def _prepare_statistics(call: CudnnCall, outputs: Outputs, dsink: Tensor | None) -> None:
    """Fill the plan's lse, and `dsink`. The sink reaches the other gradients through lse alone."""
    tensors = call.tensors
    shares = None if dsink is None else call.empty(outputs.lse.shape, torch.float32)
    call.guards.prepare_backward(
        extension.native(call.problem),
        outputs._replace(out=tensors["out"]),
        tensors["dout"],
        call.shifts,
        call.q_states,
        call.inputs.sink,
        tensors["lse"],
        shares,
        call.stream,
    )
    if dsink is not None and shares is not None:
        torch.sum(shares, (0, 2), out=dsink)
