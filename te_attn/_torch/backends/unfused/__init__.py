"""Matrix products by torch, with the compiled softmax step between them."""

from __future__ import annotations

import torch
from torch import Tensor

from te_attn._core.operands import Gradients, Inputs, Outputs
from te_attn._core.problem import Problem
from te_attn._core.rules.unfused import UnfusedCapabilities
from te_attn._torch.backends.base import Backend
from te_attn._torch.backends.unfused.passes import Backward, Forward


class UnfusedBackend(UnfusedCapabilities, Backend):
    def forward(self, problem: Problem, inputs: Inputs, outputs: Outputs, **others: Tensor) -> None:
        with torch.no_grad(), torch.autocast(inputs.q.device.type, enabled=False):
            Forward(problem, inputs, outputs, others).run()

    def backward(
        self,
        problem: Problem,
        inputs: Inputs,
        outputs: Outputs,
        dout: Tensor,
        dlse: Tensor | None,
        gradients: Gradients,
        **others: Tensor,
    ) -> None:
        with torch.no_grad(), torch.autocast(inputs.q.device.type, enabled=False):
            Backward(problem, inputs, outputs, others).run(dout, dlse, gradients)
