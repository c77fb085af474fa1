"""Access to the compiled extension, and to what it can do on a device."""

from __future__ import annotations

import importlib
from functools import cache, lru_cache
from typing import Any

import torch

from te_attn._device import Device, parts_for, runs_binary
from te_attn._internals import raw_stream
from te_attn._problem import Problem

# Without the extension the package still imports, and every backend says why it cannot run.
_C: Any
try:
    _C, load_error = importlib.import_module("te_attn._C"), ""
except ImportError as error:
    _C, load_error = None, str(error)


def part(name: str) -> Any:
    """A submodule or class of the extension, or None if it is not built."""
    return getattr(_C, name, None)


@lru_cache(maxsize=1024)
def native(problem: Problem) -> Any:
    """The problem as the kernels take it."""
    return _C.Problem(problem)


def current_stream(tensor: torch.Tensor) -> int:
    """The handle of the current stream on a CUDA tensor's device."""
    return raw_stream(tensor.get_device())


@cache
def describe(device: torch.device) -> Device:
    """A real device, with the parts of this build that have code for it."""
    built = frozenset(_C.build.parts if _C else ())
    if device.type == "cpu":
        return Device(kind="cpu", name="CPU", built=built & parts_for(0))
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
        built=built & _parts_with_code_for(arch) if _C else built,
    )


def _parts_with_code_for(arch: int) -> frozenset[str]:
    cuda = _C.build.cuda_version
    binary = [target for target in _C.build.binary if runs_binary(arch, target, cuda)]
    targets = [target for target in binary + _C.build.ptx if target <= arch]
    return parts_for(arch) & frozenset().union(*map(parts_for, targets))


def _cudnn_version() -> int:
    try:
        return torch.backends.cudnn.version() or 0
    except RuntimeError:  # torch found a cuDNN that it cannot use
        return 0
