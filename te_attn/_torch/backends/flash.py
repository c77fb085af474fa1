"""The flash backend: our own tiled kernels, for the GPU and for the CPU."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from te_attn._core.device import Device
from te_attn._core.extension import native, part
from te_attn._core.nvrtc.kernels import kernel_set
from te_attn._core.operands import DIFFERENTIABLE, PLACES, TABLE
from te_attn._core.options import Options
from te_attn._core.problem import Problem
from te_attn._core.rules import flash_plan
from te_attn._core.score.emit import constant_words, source_of
from te_attn._torch.devices import current_stream, describe
from te_attn._torch.internals import ALLOCATORS, raw_stream


def plan_launch(problem: Problem, options: Options, device: torch.device) -> Any:
    if device.type == "cuda":
        kernels = gpu_kernels(problem, describe(device), device.index)
        return launch(kernels, problem, options, partial(raw_stream, device.index))
    kernels = part("flash_cpu").kernels(_instruction_set())
    return launch(kernels, problem, options, torch.get_num_threads)


def gpu_kernels(problem: Problem, gpu: Device, index: int) -> Any:
    # Calls that may share a plan must get the same one, whichever of them comes first.
    if lengths := problem.like_key_lengths:
        problem = replace(problem, seq_kv=lengths.start)
    chosen = flash_plan.plan(problem, gpu, flash_plan.read_switches())
    if (function := problem.score_function) is None:
        return part("flash").kernels(_target(gpu, index, chosen))
    is_exact = problem.precise or problem.batch_invariant or problem.dtype == "float32"
    target = _target(gpu, index, chosen, source_of(function.program, is_exact))
    dtypes = [each.dtype for each in function.program.captured]
    target.set_score_function(constant_words(function), dtypes)
    return part("flash").kernels(target)


def launch(kernels: Any, problem: Problem, options: Options, queue: Callable[[], int]) -> Any:
    return part("Launch")(kernels, native(problem), options, _slots(), _allocate_workspace, queue)


def pack_mask(mask: Tensor) -> Tensor | None:
    """The form in which the kernels read an arbitrary mask, if they serve its device."""
    if not mask.is_cuda or not mask.numel() or "flash_sm80" not in describe(mask.device).built:
        return None
    kernels, mask = part("flash"), mask[(None,) * (4 - mask.dim())]
    packed = mask.new_empty(-(-kernels.packed_mask_bytes(mask) // 4), dtype=torch.int32)
    with torch.cuda.device(mask.device):
        any_plan = flash_plan.Plan(False, 0, False, False, 1, (1, 1))
        target = _target(describe(mask.device), mask.device.index, any_plan)
        kernels.pack_mask(target, current_stream(mask), mask, packed)
    return packed


def _target(gpu: Device, index: int, chosen: flash_plan.Plan, prelude: str = "") -> Any:
    return part("flash").Target(
        device=index,
        multiprocessors=gpu.multiprocessors,
        is_hopper="flash_sm90" in gpu.built,
        run_time=kernel_set(gpu.arch, prelude) if "flash_nvrtc" in gpu.built else "",
        **chosen._asdict(),
    )


@cache
def _slots() -> Any:
    table = {name: (PLACES[name], operand.rank) for name, operand in TABLE.items()}
    return part("OperandSlots")(table, {name: place for place, name in enumerate(DIFFERENTIABLE)})


def _allocate_workspace(size: int) -> Tensor:
    """Only the GPU's kernels ask for one."""
    return ALLOCATORS["cuda"]((size,), (1,), torch.uint8)


def _instruction_set() -> str:
    """The one that TE_ATTN_CPU_ISA names, or else the fastest that this processor runs."""
    available = part("flash_cpu").instruction_sets
    chosen = os.environ.get("TE_ATTN_CPU_ISA", "").lower() or available[0]
    if chosen not in available:
        raise ValueError(
            f"TE_ATTN_CPU_ISA is {chosen!r}, but this processor runs only {', '.join(available)}"
        )
    return chosen
