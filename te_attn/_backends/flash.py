"""The flash backend: our own tiled kernels."""

from __future__ import annotations

from torch import Tensor

from te_attn._backends.base import Backend, Gradients, Inputs, Outputs
from te_attn._backends.flash_cpu import CpuFlash
from te_attn._backends.rules import not_built
from te_attn._device import Device
from te_attn._problem import Problem

_CPU = CpuFlash()


class FlashBackend(Backend):
    name = "flash"

    def refusals(self, problem: Problem, device: Device) -> list[str]:
        return _CPU.refusals(problem, device) if device.kind == "cpu" else [not_built(device)]

    def forward(self, problem: Problem, inputs: Inputs, outputs: Outputs) -> None:
        _CPU.forward(problem, inputs, outputs)

    def backward(
        self,
        problem: Problem,
        inputs: Inputs,
        outputs: Outputs,
        dout: Tensor,
        dlse: Tensor | None,
        gradients: Gradients,
    ) -> None:
        _CPU.backward(problem, inputs, outputs, dout, dlse, gradients)


def pack_mask(mask: Tensor) -> Tensor | None:
    """The form in which the kernels read an arbitrary mask, if that is not the mask itself."""
    return None
