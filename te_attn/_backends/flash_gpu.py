"""The flash backend on a GPU: what it accepts, and the tensors that its kernels need."""

from __future__ import annotations

from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor

from te_attn._backends.base import Backend, Gradients, Inputs, Outputs, Repeat
from te_attn._backends.flash_plan import Plan, Switches, plan, read_switches
from te_attn._backends.rules import not_built, pages_need_no_gradient
from te_attn._device import Device
from te_attn._extension import ALLOCATORS, current_stream, describe, native, part
from te_attn._problem import Problem

_MAX_HEAD_SIZE = 256
_MIN_SHARED_KB = 99
_MAX_ROWS = 1 << 28  # so that a position and a window's bound add up in 32 bits


def _has_tensor_cores(problem: Problem, device: Device) -> str | None:
    """On a GPU: sm80 or later, with 99 KB of shared memory per block, and code built for it."""
    if device.arch < 80:
        return f"it needs sm80 or later, and this is {device}"
    if device.shared_memory < _MIN_SHARED_KB * 1024:
        has = device.shared_memory // 1024
        return f"it needs {_MIN_SHARED_KB} KB of shared memory per block, and {device} has {has}"
    return None if "flash_sm80" in device.built else not_built(device)


def _is_half_precision(problem: Problem, device: Device) -> str | None:
    """On a GPU: float16 or bfloat16."""
    if problem.dtype not in ("float16", "bfloat16"):
        return f"it takes float16 and bfloat16, not {problem.dtype}; cast, or use autocast"
    return None


def _heads_fit(problem: Problem, device: Device) -> str | None:
    """On a GPU: head sizes up to 256."""
    if (size := max(problem.head_qk, problem.head_v)) > _MAX_HEAD_SIZE:
        return f"it takes head sizes up to {_MAX_HEAD_SIZE}, not {size}"
    return None


def _rows_fit(problem: Problem, device: Device) -> str | None:
    """On a GPU: up to 2^28 tokens in a sequence or a packed buffer."""
    rows = max(problem.tokens_q or problem.seq_q, problem.tokens_kv or problem.seq_kv)
    return f"it takes up to {_MAX_ROWS} tokens, not {rows}" if rows > _MAX_ROWS else None


class GpuFlash(Backend):
    name = "flash"
    rules = (_has_tensor_cores, _is_half_precision, _heads_fit, _rows_fit, pages_need_no_gradient)

    def forward(self, problem: Problem, inputs: Inputs, outputs: Outputs) -> Repeat | None:
        return _run(problem, inputs, outputs)

    def backward(
        self,
        problem: Problem,
        inputs: Inputs,
        outputs: Outputs,
        dout: Tensor,
        dlse: Tensor | None,
        gradients: Gradients,
    ) -> Repeat | None:
        return _run(problem, inputs, outputs, dout, dlse, gradients)


def _run(problem: Problem, inputs: Inputs, *others: Any) -> Repeat:
    launch = _launch(problem, inputs.q.device, read_switches())
    part("flash").run(launch, part("Tensors")(inputs, *others))
    return Repeat(launch, (inputs, *others))


def pack_mask(mask: Tensor) -> Tensor | None:
    """The form in which the kernels read an arbitrary mask, if they serve its device."""
    if not mask.is_cuda or not mask.numel() or "flash_sm80" not in describe(mask.device).built:
        return None
    kernels = part("flash")
    packed = mask.new_empty(-(-kernels.packed_mask_bytes(mask) // 4), dtype=torch.int32)
    with torch.cuda.device(mask.device):
        target = _target(mask.device, Plan(False, 0, False, False, 1, (1, 1)))
        kernels.pack_mask(target, current_stream(mask), mask, packed)
    return packed


@lru_cache(maxsize=1024)
def _launch(problem: Problem, device: torch.device, switches: Switches) -> Any:
    target = _target(device, plan(problem, describe(device), switches))
    stream = torch._C._cuda_getCurrentRawStream
    return part("flash").launch(target, stream, _scratch, native(problem))


def _scratch(size: int) -> Tensor:
    return ALLOCATORS["cuda"]((size,), (1,), torch.uint8)


@cache
def _target(device: torch.device, chosen: Plan) -> Any:
    gpu = describe(device)
    return part("flash").Target(
        device=device.index,
        multiprocessors=gpu.multiprocessors,
        is_hopper="flash_sm90" in gpu.built,
        **chosen._asdict(),
    )
