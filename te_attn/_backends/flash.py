"""The flash backend: our own tiled kernels, for the GPU and for the CPU."""

from __future__ import annotations

from torch import Tensor

from te_attn._backends.base import Backend, Gradients, Inputs, Outputs, Repeat
from te_attn._backends.flash_cpu import ISA_VARIABLE, CpuFlash
from te_attn._backends.flash_gpu import GpuFlash, pack_mask
from te_attn._backends.flash_plan import SWITCH_CHOICES
from te_attn._device import Device
from te_attn._problem import Problem

__all__ = ["VARIABLES", "FlashBackend", "pack_mask"]

VARIABLES = (*SWITCH_CHOICES, ISA_VARIABLE)  # all that steer the kernels

_CPU, _GPU = CpuFlash(), GpuFlash()


class FlashBackend(Backend):
    name = "flash"

    def refusals(self, problem: Problem, device: Device) -> list[str]:
        return (_GPU if device.kind == "cuda" else _CPU).refusals(problem, device)

    def forward(self, problem: Problem, inputs: Inputs, outputs: Outputs) -> Repeat | None:
        return (_GPU if inputs.q.is_cuda else _CPU).forward(problem, inputs, outputs)

    def backward(
        self,
        problem: Problem,
        inputs: Inputs,
        outputs: Outputs,
        dout: Tensor,
        dlse: Tensor | None,
        gradients: Gradients,
    ) -> Repeat | None:
        kernels = _GPU if inputs.q.is_cuda else _CPU
        return kernels.backward(problem, inputs, outputs, dout, dlse, gradients)
