"""The description of a device and of what this build can run on it, as plain data."""

from __future__ import annotations

import re
from dataclasses import dataclass

# Their code runs nowhere else, and before CUDA 13.2 they run no other GPU's.
_JETSON_ARCHS = (53, 62, 72, 87, 101)


@dataclass(frozen=True, kw_only=True)
class Device:
    """A real or made-up device."""

    kind: str  # "cuda" or "cpu"
    name: str = ""
    arch: int = 0  # compute capability as in sm90; 0 on the CPU
    shared_memory: int = 0  # most bytes per block, opted in
    multiprocessors: int = 0
    cudnn_version: int = 0  # 91900 for 9.19.0; 0 if there is none
    # Parts of the extension with code for this device: "unfused", "fused", "flash_sm80",
    # "flash_sm90", "flash_cpu". With "flash_nvrtc", more of flash's kernels can be compiled for it.
    built: frozenset[str] = frozenset()

    def __str__(self) -> str:
        return f"sm{self.arch}" if self.kind == "cuda" else self.kind


def parts_for(arch: int) -> frozenset[str]:
    """The parts of a full build that serve a GPU, or the CPU if `arch` is 0."""
    if arch == 0:
        return frozenset({"unfused", "flash_cpu"})
    serves = {"unfused": True, "fused": arch >= 80, "flash_sm80": arch >= 80}
    serves |= {"flash_sm90": arch == 90, "flash_nvrtc": arch >= 80}
    return frozenset(part for part, it_does in serves.items() if it_does)


def runs_binary(arch: int, target: int, cuda_version: int) -> bool:
    """Whether a GPU runs the machine code that a CUDA (13000 for 13.0) made for `target`."""
    if target in _JETSON_ARCHS or (arch in _JETSON_ARCHS and cuda_version < 13020):
        return arch == target
    return arch // 10 == target // 10 and target <= arch


def made_up_device(name: str, cudnn_version: int = 91900) -> Device:
    """The CPU, or a typical GPU of an architecture such as "sm86" or "8.6", with a full build."""
    if name.lower() == "cpu":
        return Device(kind="cpu", name="CPU", built=parts_for(0))
    spelling = re.fullmatch(r"(?:sm_?)?([1-9]\d?)\.?(\d)[af]?", name.lower())
    if spelling is None:
        raise ValueError(f"the architecture is {name!r}; expected 'cpu' or a name such as 'sm86'")
    arch = int(spelling[1] + spelling[2])
    return Device(
        kind="cuda",
        name=f"a typical sm{arch} GPU",
        arch=arch,
        shared_memory=_shared_kilobytes(arch) * 1024,
        multiprocessors=132 if 90 <= arch < 120 else 108,
        cudnn_version=cudnn_version,
        built=parts_for(arch),
    )


def _shared_kilobytes(arch: int) -> int:
    if arch < 80:
        return {70: 96, 72: 96, 75: 64}.get(arch, 48)
    if arch in (80, 87):
        return 163
    return 227 if 90 <= arch < 120 else 99
