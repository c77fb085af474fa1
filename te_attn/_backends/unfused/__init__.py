"""Matrix products by torch, with the compiled softmax step between them."""

from __future__ import annotations

import torch
from torch import Tensor

from te_attn._backends.base import Backend, Gradients, Inputs, Outputs
from te_attn._backends.rules import not_built
from te_attn._backends.unfused.passes import Backward, Forward
from te_attn._device import Device
from te_attn._problem import Problem


def is_built(problem: Problem, device: Device) -> str | None:
    """The build has code for the device."""
    return None if "unfused" in device.built else not_built(device)


class UnfusedBackend(Backend):
    """Takes every problem, empty ones included."""

    name = "unfused"
    rules = (is_built,)

    def forward(self, problem: Problem, inputs: Inputs, outputs: Outputs) -> None:
        with torch.no_grad(), torch.autocast(inputs.q.device.type, enabled=False):
            Forward(problem, inputs, outputs).run()

    def backward(
        self,
        problem: Problem,
        inputs: Inputs,
        outputs: Outputs,
        dout: Tensor,
        dlse: Tensor | None,
        gradients: Gradients,
    ) -> None:
        with torch.no_grad(), torch.autocast(inputs.q.device.type, enabled=False):
            Backward(problem, inputs, outputs).run(dout, dlse, gradients)
