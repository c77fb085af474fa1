"""The flash backend on the CPU: tiled, threaded, and linear in memory."""

from __future__ import annotations

import math
import os

import torch
from torch import Tensor

from te_attn._backends.base import Backend, Gradients, Inputs, Outputs, Repeat, Rows
from te_attn._backends.rules import not_built, pages_need_no_gradient
from te_attn._device import Device
from te_attn._extension import native, part
from te_attn._problem import Problem

ISA_VARIABLE = "TE_ATTN_CPU_ISA"


def _is_built(problem: Problem, device: Device) -> str | None:
    return None if "flash_cpu" in device.built else not_built(device)


def _has_supported_dtype(problem: Problem, device: Device) -> str | None:
    if problem.dtype == "float64":
        return "on the CPU it takes float32, bfloat16 and float16, not float64"
    return None


class CpuFlash(Backend):
    """Its results are the same bits on every run, whatever the number of threads."""

    name = "flash"
    rules = (_is_built, _has_supported_dtype, pages_need_no_gradient)

    def forward(self, problem: Problem, inputs: Inputs, outputs: Outputs) -> Repeat | None:
        _fill_padding(inputs.q_rows, 0, outputs.out, outputs.lse_residual)
        _fill_padding(inputs.q_rows, -math.inf, outputs.lse, outputs.row_max)
        part("flash_cpu").forward(
            native(problem), inputs, outputs, instruction_set(), torch.get_num_threads()
        )
        return None if _has_padding(inputs.q_rows) else _repeat(problem, inputs, outputs)

    def backward(
        self,
        problem: Problem,
        inputs: Inputs,
        outputs: Outputs,
        dout: Tensor,
        dlse: Tensor | None,
        gradients: Gradients,
    ) -> Repeat | None:
        _fill_padding(inputs.q_rows, 0, gradients.dq)
        _fill_padding(inputs.kv_rows, 0, gradients.dk, gradients.dv)
        arguments = (native(problem), inputs, outputs, dout, dlse, gradients)
        part("flash_cpu").backward(*arguments, instruction_set(), torch.get_num_threads())
        return None if problem.padding != "none" else _repeat(problem, *arguments[1:])


def _repeat(problem: Problem, *tensors: object) -> Repeat:
    launch = part("flash_cpu").launch(native(problem), instruction_set(), torch.get_num_threads)
    return Repeat(launch, tensors)


def instruction_set() -> str:
    """The one that TE_ATTN_CPU_ISA names, or else the fastest that this processor runs."""
    available = part("flash_cpu").instruction_sets
    chosen = os.environ.get(ISA_VARIABLE, "").lower() or available[0]
    if chosen not in available:
        raise ValueError(
            f"{ISA_VARIABLE} is {chosen!r}, but this processor runs only {', '.join(available)}"
        )
    return chosen


def _has_padding(rows: Rows) -> bool:
    return rows.cu_seqlens is not None or rows.padding is not None


def _fill_padding(rows: Rows, value: float, *tensors: Tensor | None) -> None:
    """The kernels write real rows only."""
    if _has_padding(rows):
        for tensor in tensors:
            if tensor is not None:
                tensor.fill_(value)
