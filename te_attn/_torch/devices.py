"""torch's devices, as the core describes them."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch

from te_attn._core.device import Device
from te_attn._core.extension import built_parts
from te_attn._torch.internals import raw_stream


def current_stream(tensor: torch.Tensor) -> int | None:
    """The handle of the current stream on a tensor's GPU; None on the CPU."""
    return raw_stream(tensor.get_device()) if tensor.is_cuda else None


@cache
def describe(device: torch.device) -> Device:
    """A real device, with the parts of this build that have code for it."""
    if device.type == "cpu":
        return Device(kind="cpu", name="CPU", built=built_parts(0))
    if device.type != "cuda" or torch.version.hip:
        raise ValueError(f"te_attn runs on NVIDIA GPUs and on the CPU, not on {device}")
    gpu: Any = torch.cuda.get_device_properties(device)
    arch = 10 * gpu.major + gpu.minor
    return Device(
        kind="cuda",
        name=gpu.name,
        arch=arch,
        shared_memory=gpu.shared_memory_per_block_optin,
        multiprocessors=gpu.multi_processor_count,
        cudnn_version=_cudnn_version(),
        built=built_parts(arch),
    )


def _cudnn_version() -> int:
    try:
        return torch.backends.cudnn.version() or 0
    except RuntimeError:  # torch found a cuDNN that it cannot use
        return 0
