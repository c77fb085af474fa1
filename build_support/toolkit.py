"""Finds nvcc and the cuDNN headers, and names the wheels that supply what is missing."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from build_support import BuildError
from build_support.config import Config

WHEELS_CUDA_VERSION = (13, 0)
_WHEELS_OLDEST_ARCH = 75
# Pinned together: ptxas rejects what a newer nvvm emits.
NVCC_WHEELS = (
    "nvidia-cuda-nvcc==13.0.88",
    "nvidia-nvvm==13.0.88",
    "nvidia-cuda-crt==13.0.88",
    "nvidia-cuda-runtime==13.0.96",
    "nvidia-cuda-cccl==13.0.85",
)
FRONTEND_VERSION = "1.28.0"


class Toolkit(NamedTuple):
    nvcc: Path
    version: tuple[int, int]
    archs: frozenset[int]
    include_dirs: tuple[Path, ...]
    library_dirs: tuple[Path, ...]


class Header(NamedTuple):
    """A header that the fused backend needs: where it is, and which wheel has it."""

    name: str
    folder: Path | None
    wheel: str


def find_toolkit() -> Toolkit | None:
    """The toolkit at CUDA_HOME, on the PATH, in the usual place or in installed wheels."""
    if home := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        candidates = [Path(home, "bin/nvcc")]
    else:
        candidates = [Path(shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc")]
    candidates += _in_packages("nvidia/cu13/bin/nvcc")
    return next((describe_toolkit(nvcc) for nvcc in candidates if nvcc.is_file()), None)


def cudnn_headers(toolkit: Toolkit | None) -> list[Header]:
    major = (toolkit.version if toolkit else WHEELS_CUDA_VERSION)[0]
    system = [*(toolkit.include_dirs if toolkit else ()), Path("/usr/include")]
    frontends = [
        record.parent / "include"
        for record in _in_packages(f"nvidia_cudnn_frontend-{FRONTEND_VERSION}.dist-info")
    ]
    cudnns = [
        folder for folder in _in_packages("nvidia/cudnn*/include") + system if _recent(folder)
    ]
    nvrtcs = system + _in_packages("nvidia/cu13/include" if major >= 13 else "nvidia/*/include")
    nvrtc_wheel = "nvidia-cuda-nvrtc==13.0.*" if major >= 13 else "nvidia-cuda-nvrtc-cu12"
    return [
        _locate("cudnn_frontend.h", frontends, f"nvidia-cudnn-frontend=={FRONTEND_VERSION}"),
        _locate("cudnn.h", cudnns, f"nvidia-cudnn-jit-cu{min(major, 13)}==9.19.0.56"),
        _locate("nvrtc.h", nvrtcs, nvrtc_wheel),
    ]


def missing_wheels(config: Config, toolkit: Toolkit | None) -> list[str]:
    """What the build needs beyond this machine. Raises if it could not work even then."""
    if not config.targets:
        return []
    _check_driver(config, toolkit)
    _check_archs(config, toolkit)
    wheels = [] if toolkit else list(NVCC_WHEELS)
    if "fused" in config.parts:
        wheels += [header.wheel for header in cudnn_headers(toolkit) if not header.folder]
    return wheels


def _check_driver(config: Config, toolkit: Toolkit | None) -> None:
    major, minor = toolkit.version if toolkit else WHEELS_CUDA_VERSION
    if config.driver is None or major <= config.driver.cuda_version[0]:
        return
    driver_major, driver_minor = config.driver.cuda_version
    raise BuildError(
        f"the compiler ({toolkit.nvcc if toolkit else 'nvcc from wheels'}) is CUDA "
        f"{major}.{minor}, but this machine's driver runs CUDA {driver_major}.{driver_minor} at "
        f"most. Update the driver, or point CUDA_HOME at a CUDA {driver_major} toolkit. To build "
        "for another machine, set TORCH_CUDA_ARCH_LIST and CUDA_VISIBLE_DEVICES= (empty)."
    )


def _check_archs(config: Config, toolkit: Toolkit | None) -> None:
    major, minor = toolkit.version if toolkit else WHEELS_CUDA_VERSION
    if major < 12:
        raise BuildError(f"found CUDA {major}.{minor}; point CUDA_HOME at CUDA 12 or later.")
    for arch, _ in config.targets:
        if arch not in toolkit.archs if toolkit else arch < _WHEELS_OLDEST_ARCH:
            raise BuildError(
                f"CUDA {major}.{minor} cannot compile for sm{arch}. Point CUDA_HOME at a toolkit "
                "that can, or set TORCH_CUDA_ARCH_LIST to a list without it."
            )


def describe_toolkit(nvcc: Path) -> Toolkit:
    release = re.search(r"release (\d+)\.(\d+)", _ask(nvcc, "--version"))
    if not release:
        raise BuildError(f"{nvcc} does not report a CUDA version; point CUDA_HOME at a toolkit.")
    # The nvcc on the PATH may be a wrapper, so only it knows where its files are.
    profile = _ask(nvcc, "--dryrun", "-x", "cu", "-c", os.devnull)
    settings = dict(re.findall(r"^#\$ (\w+)=(.*)$", profile, re.MULTILINE))
    top = Path(settings.get("TOP", nvcc.parent.parent))
    includes = [*re.findall(r'"-I([^"]+)"', settings.get("INCLUDES", "")), top / "include"]
    libraries = [*re.findall(r'"-L([^"]+)"', settings.get("LIBRARIES", "")), top / "lib"]
    return Toolkit(
        nvcc=nvcc,
        version=(int(release[1]), int(release[2])),
        archs=frozenset(map(int, re.findall(r"sm_(\d+)", _ask(nvcc, "--list-gpu-code")))),
        include_dirs=_existing(includes),
        library_dirs=_existing(libraries),
    )


def _ask(nvcc: Path, *arguments: str) -> str:
    result = subprocess.run([nvcc, *arguments], capture_output=True, text=True, check=False)
    return result.stdout + result.stderr


def _existing(folders: Iterable[str | Path]) -> tuple[Path, ...]:
    return tuple(dict.fromkeys(Path(path).resolve() for path in folders if Path(path).is_dir()))


def _in_packages(pattern: str) -> list[Path]:
    # An isolated build drops the environment from sys.path, but its torch may have brought cuDNN.
    folders = _existing([*filter(None, sys.path), sysconfig.get_path("platlib")])
    return [path for folder in folders for path in sorted(folder.glob(pattern))]


def _locate(name: str, folders: Iterable[Path], wheel: str) -> Header:
    return Header(name, next((path for path in folders if (path / name).is_file()), None), wheel)


def _recent(folder: Path) -> bool:
    """Whether the cuDNN headers here declare everything that the fused backend uses."""
    header = folder / "cudnn_version.h"
    text = header.read_text() if header.is_file() else ""
    return tuple(map(int, re.findall(r"#define CUDNN_M(?:AJ|IN)OR (\d+)", text))) >= (9, 19)
