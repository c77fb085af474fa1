"""The flash backend on a GPU: what it accepts, and the tensors that its kernels need."""

from __future__ import annotations

import operator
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
_CHUNK = 8  # elements in the 16 bytes that the kernels move at a time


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
        _, target, problem_, launch = _prepare(problem, inputs.q.device, read_switches())
        out = _writable(outputs.out)
        written = outputs if out is outputs.out else outputs._replace(out=out)
        tensors = (_readable_inputs(inputs), written)
        part("flash").forward(target, current_stream(out), _scratch, problem_, *tensors)
        _gather(outputs.out, out)
        return Repeat(launch, tensors) if tensors[0] is inputs and written is outputs else None

    def backward(
        self,
        problem: Problem,
        inputs: Inputs,
        outputs: Outputs,
        dout: Tensor,
        dlse: Tensor | None,
        gradients: Gradients,
    ) -> Repeat | None:
        chosen, target, problem_, launch = _prepare(problem, inputs.q.device, read_switches())
        written = Gradients(
            _writable(gradients.dq),
            _writable(gradients.dk, chosen.key_parts),
            _writable(gradients.dv, chosen.key_parts),
            _bias_parts(gradients.dbias, chosen.bias_parts),
            None if gradients.dsink is None else torch.zeros_like(outputs.lse),
        )
        saved = Outputs(_readable(outputs.out), outputs.lse, outputs.lse_residual)
        tensors = (_readable_inputs(inputs), saved, _readable(dout), dlse, written)
        part("flash").backward(target, current_stream(dout), _scratch, problem_, *tensors)

        for whole, parts in zip(gradients[:3], written[:3], strict=True):
            _gather(whole, parts)
        if gradients.dbias is not None and written.dbias is not gradients.dbias:
            assert written.dbias is not None
            gradients.dbias.copy_(written.dbias.sum_to_size(gradients.dbias.shape))
        if written.dsink is not None:
            torch.sum(written.dsink, (0, 2), out=gradients.dsink)
        given, used = (
            (inputs, outputs.out, dout, *gradients),
            (tensors[0], saved.out, tensors[2], *written),
        )
        return Repeat(launch, tensors) if all(map(operator.is_, given, used)) else None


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
def _prepare(
    problem: Problem, device: torch.device, switches: Switches
) -> tuple[Plan, Any, Any, Any]:
    chosen = plan(problem, describe(device), switches)
    target, problem_ = _target(device, chosen), native(problem)
    launch = part("flash").launch(target, torch._C._cuda_getCurrentRawStream, _scratch, problem_)
    return chosen, target, problem_, launch


def _scratch(size: int) -> Tensor:
    return ALLOCATORS["cuda"]((size,), (1,), torch.uint8)


@cache
def _target(device: torch.device, chosen: Plan) -> Any:
    gpu = describe(device)
    return part("flash").Target(
        device=device.index,
        multiprocessors=gpu.multiprocessors,
        shared_limit=chosen.shared_limit,
        is_hopper="flash_sm90" in gpu.built,
        uses_sm90=chosen.uses_sm90,
        long_rows=chosen.long_rows,
        one_pass=chosen.one_pass,
    )


def _is_chunked(tensor: Tensor) -> bool:
    """Whether every row is a whole number of aligned, contiguous chunks."""
    entries, rows, heads, columns = tensor.stride()
    odd_bits = (entries | rows | heads | tensor.shape[3]) % _CHUNK | tensor.data_ptr() % 16
    return columns == 1 and not odd_bits


def _readable(tensor: Tensor) -> Tensor:
    if _is_chunked(tensor):
        return tensor
    copy, width = _new_like(tensor), tensor.shape[3]
    copy[..., :width] = tensor
    copy[..., width:] = 0
    return copy


def _readable_inputs(inputs: Inputs) -> Inputs:
    q, k, v = inputs[:3]
    if _is_chunked(q) and _is_chunked(k) and _is_chunked(v):
        return inputs
    return inputs._replace(q=_readable(q), k=_readable(k), v=_readable(v))


def _writable(tensor: Tensor, parts: int = 1) -> Tensor:
    return tensor if parts == 1 and _is_chunked(tensor) else _new_like(tensor, parts)


def _new_like(tensor: Tensor, parts: int = 1) -> Tensor:
    entries, rows, heads, width = tensor.shape
    return tensor.new_empty((entries, rows, heads * parts, width + -width % _CHUNK))


def _gather(whole: Tensor, written: Tensor) -> None:
    """Undo `_writable`."""
    if written is not whole:
        _, _, heads, width = whole.shape
        torch.sum(written[..., :width].unflatten(2, (heads, -1)), 3, out=whole)


def _bias_parts(dbias: Tensor | None, parts: tuple[int, int]) -> Tensor | None:
    """Where the kernel writes: float32 parts, unless it can finish the gradient itself."""
    if dbias is None or (dbias.shape[:2] == parts and 1 not in dbias.shape[2:]):
        return dbias
    return dbias.new_empty((*parts, *dbias.shape[2:]), dtype=torch.float32)
