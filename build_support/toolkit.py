"""Finds an nvcc that can do the build."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from build_support import BuildError
from build_support.config import Config

Version = tuple[int, int]

TESTED_CUDA = (13, 0)
OLDEST_CUDA = (12, 8)
WHEEL_NVCC = "nvidia/cu13/bin/nvcc"
_USUAL_NVCC = Path("/usr/local/cuda/bin/nvcc")
_WHEELS_OLDEST_ARCH = 75
_GLIBC_WITH_RSQRT = (2, 42)  # its declaration clashes with that of CUDA before 13.2
_LAUNCHERS = ("ccache", "sccache", "distcc")


class Toolkit(NamedTuple):
    nvcc: Path
    version: Version
    archs: frozenset[int]
    include_dirs: tuple[Path, ...]
    library_dirs: tuple[Path, ...]


def find_toolkit(config: Config) -> Toolkit | None:
    """The toolkit at CUDA_HOME, or else the first that works; None if wheels must supply one."""
    if not config.targets:
        return None
    if home := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        named = Path(home, "bin/nvcc")
        if named.is_file():
            return _working(config, describe_toolkit(named))
    system = [Path(shutil.which("nvcc") or ""), _USUAL_NVCC]
    for nvcc in filter(Path.is_file, dict.fromkeys(system + in_packages(WHEEL_NVCC))):
        toolkit = describe_toolkit(nvcc)
        try:
            return _working(config, toolkit)
        except BuildError as error:
            if nvcc.match(WHEEL_NVCC) and toolkit.version == wheels_cuda_version():
                raise  # fetching the wheels would bring this one again
            print(f"te_attn: passing over {nvcc}: {error}", file=sys.stderr)
    return None


def wheels_cuda_version() -> Version:
    """The release that pip fetches: the tested one, unless this machine's glibc rules it out."""
    glibc = tuple(map(int, re.findall(r"\d+", os.confstr("CS_GNU_LIBC_VERSION") or "")))
    return (13, 2) if glibc >= _GLIBC_WITH_RSQRT else TESTED_CUDA


def check_toolkit(config: Config, toolkit: Toolkit | None) -> None:
    """Raise if this toolkit, or that of the wheels, does not suit the driver or the targets."""
    major, minor = version = toolkit.version if toolkit else wheels_cuda_version()
    found = f"the compiler ({toolkit.nvcc if toolkit else 'nvcc from wheels'}) is CUDA"
    if version < OLDEST_CUDA:
        raise BuildError(
            f"{found} {major}.{minor}; expected {OLDEST_CUDA[0]}.{OLDEST_CUDA[1]} or later. Point "
            "CUDA_HOME at a newer toolkit, or leave it unset to have pip fetch one."
        )
    if config.driver and major > config.driver.cuda_version[0]:
        driver_major, driver_minor = config.driver.cuda_version
        raise BuildError(
            f"{found} {major}.{minor}, but this machine's driver runs CUDA {driver_major}."
            f"{driver_minor} at most. Update the driver, or point CUDA_HOME at a CUDA "
            f"{driver_major} toolkit. To build for another machine, set TORCH_CUDA_ARCH_LIST and "
            "CUDA_VISIBLE_DEVICES= (empty)."
        )
    for arch, _ in config.targets:
        if arch not in toolkit.archs if toolkit else arch < _WHEELS_OLDEST_ARCH:
            raise BuildError(
                f"CUDA {major}.{minor} cannot compile for sm{arch}. Point CUDA_HOME at a toolkit "
                "that can, or set TORCH_CUDA_ARCH_LIST to a list without it."
            )


def nvcc_command(config: Config, nvcc: Path) -> list[str]:
    """nvcc, with CXX as its host compiler unless nvcc's own variable names another."""
    programs = [word for word in config.cxx if Path(word).name not in _LAUNCHERS]
    follows_cxx = programs and not os.environ.get("NVCC_CCBIN")
    return [str(nvcc), *([f"-ccbin={programs[0]}"] if follows_cxx else [])]


def _working(config: Config, toolkit: Toolkit) -> Toolkit:
    check_toolkit(config, toolkit)
    # Only a trial tells whether nvcc gets on with this machine's compiler and C library.
    with tempfile.TemporaryDirectory() as folder:
        arguments = ["-x", "cu", "-c", os.devnull, "-o", f"{folder}/empty.o"]
        command = [*nvcc_command(config, toolkit.nvcc), *arguments]
        trial = subprocess.run(command, capture_output=True, text=True, check=False)
    if trial.returncode:
        raise BuildError(
            f"{toolkit.nvcc} cannot compile an empty file. Set CXX to a compiler that it supports, "
            "or use another toolkit: glibc 2.42 and later need CUDA 13.2, which pip fetches if "
            f"CUDA_HOME is unset. It said:\n{(trial.stdout + trial.stderr).strip()}"
        )
    return toolkit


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


def in_packages(pattern: str) -> list[Path]:
    # An isolated build drops the environment from sys.path, but its torch may have brought cuDNN.
    folders = _existing([*filter(None, sys.path), sysconfig.get_path("platlib")])
    return [path for folder in folders for path in sorted(folder.glob(pattern))]


def _ask(nvcc: Path, *arguments: str) -> str:
    result = subprocess.run([nvcc, *arguments], capture_output=True, text=True, check=False)
    return result.stdout + result.stderr


def _existing(folders: Iterable[str | Path]) -> tuple[Path, ...]:
    return tuple(dict.fromkeys(Path(path).resolve() for path in folders if Path(path).is_dir()))
