"""The flash backend: our own tiled kernels, for the GPU and for the CPU."""

from __future__ import annotations

import os
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from te_attn._core.extension import native, part
from te_attn._core.operands import DIFFERENTIABLE, PLACES, TABLE
from te_attn._core.options import Options
from te_attn._core.problem import Problem
from te_attn._core.rules import flash_plan
from te_attn._torch.devices import current_stream, describe
from te_attn._torch.internals import ALLOCATORS, raw_stream


def plan_launch(problem: Problem, options: Options, device: torch.device) -> Any:
    queue: Any
    if device.type == "cuda":
        # Calls that may share a plan must get the same one, whichever of them comes first.
        lengths = problem.like_key_lengths
        typical = replace(problem, seq_kv=lengths.start) if lengths else problem
        chosen = flash_plan.plan(typical, describe(device), flash_plan.read_switches())
        kernels = part("flash").kernels(_target(device, chosen))
        queue = partial(raw_stream, device.index)
    else:
        kernels, queue = part("flash_cpu").kernels(_instruction_set()), torch.get_num_threads
    return part("Launch")(kernels, native(problem), options, _slots(), _allocate_workspace, queue)


def pack_mask(mask: Tensor) -> Tensor | None:
    """The form in which the kernels read an arbitrary mask, if they serve its device."""
    if not mask.is_cuda or not mask.numel() or "flash_sm80" not in describe(mask.device).built:
        return None
    kernels, mask = part("flash"), mask[(None,) * (4 - mask.dim())]
    packed = mask.new_empty(-(-kernels.packed_mask_bytes(mask) // 4), dtype=torch.int32)
    with torch.cuda.device(mask.device):
        target = _target(mask.device, flash_plan.Plan(False, 0, False, False, 1, (1, 1)))
        kernels.pack_mask(target, current_stream(mask), mask, packed)
    return packed


@cache
def _target(device: torch.device, chosen: flash_plan.Plan) -> Any:
    gpu = describe(device)
    return part("flash").Target(
        device=device.index,
        multiprocessors=gpu.multiprocessors,
        is_hopper="flash_sm90" in gpu.built,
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
