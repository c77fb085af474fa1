"""Finds cuDNN's headers, and names the wheels that supply what the machine lacks."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from build_support.config import Config
from build_support.toolkit import Toolkit, check_toolkit, in_packages, wheels_cuda_version

# Pinned together: ptxas rejects what a newer nvvm emits.
_NVCC_PACKAGES = ("cuda-nvcc", "nvvm", "cuda-crt", "cuda-runtime", "cuda-cccl")
_NVCC_PINS = {
    (13, 0): ("13.0.88", "13.0.88", "13.0.88", "13.0.96", "13.0.85"),
    (13, 2): ("13.2.86",) * 5,
}
_FRONTEND_VERSION = "1.28.0"
# Older headers lack what fused uses. For newer ones, see the assertion in csrc/fused/plan.cpp.
_CUDNN_HEADERS = ((9, 19), (9, 20))


class Header(NamedTuple):
    """A header that the fused backend needs: where it is, and which wheel has it."""

    name: str
    folder: Path | None
    wheel: str


def missing_wheels(config: Config, toolkit: Toolkit | None) -> list[str]:
    """What the build needs beyond this machine. Raises if it could not work even then."""
    if not config.targets:
        return []
    check_toolkit(config, toolkit)
    wheels = [] if toolkit else _nvcc_wheels()
    if "fused" in config.parts:
        wheels += [header.wheel for header in cudnn_headers(toolkit) if not header.folder]
    return wheels


def cudnn_headers(toolkit: Toolkit | None) -> list[Header]:
    """In the order of the include path, on which no other cudnn.h may come before the chosen."""
    major = (toolkit.version if toolkit else wheels_cuda_version())[0]
    system = [*(toolkit.include_dirs if toolkit else ()), Path("/usr/include")]
    frontends = [
        record.parent / "include"
        for record in in_packages(f"nvidia_cudnn_frontend-{_FRONTEND_VERSION}.dist-info")
    ]
    cudnns = [
        folder
        for folder in in_packages("nvidia/cudnn*/include") + system
        if _cudnn_release(folder) in _CUDNN_HEADERS
    ]
    nvrtcs = system + in_packages("nvidia/cu13/include" if major >= 13 else "nvidia/*/include")
    nvrtc_wheel = "nvidia-cuda-nvrtc==13.0.*" if major >= 13 else "nvidia-cuda-nvrtc-cu12"
    return [
        _locate("cudnn.h", cudnns, f"nvidia-cudnn-jit-cu{min(major, 13)}==9.19.0.56"),
        _locate("cudnn_frontend.h", frontends, f"nvidia-cudnn-frontend=={_FRONTEND_VERSION}"),
        _locate("nvrtc.h", nvrtcs, nvrtc_wheel),
    ]


def _nvcc_wheels() -> list[str]:
    pins = zip(_NVCC_PACKAGES, _NVCC_PINS[wheels_cuda_version()], strict=True)
    return [f"nvidia-{name}=={pin}" for name, pin in pins]


def _locate(name: str, folders: Iterable[Path], wheel: str) -> Header:
    return Header(name, next((path for path in folders if (path / name).is_file()), None), wheel)


def _cudnn_release(folder: Path) -> tuple[int, ...]:
    header = folder / "cudnn_version.h"
    text = header.read_text() if header.is_file() else ""
    return tuple(map(int, re.findall(r"#define CUDNN_M(?:AJ|IN)OR (\d+)", text)))
