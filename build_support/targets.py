"""The GPU architectures to compile for."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Iterable
from typing import NamedTuple

from build_support import BuildError

_COMPUTE_CAPABILITY_MAJOR, _COMPUTE_CAPABILITY_MINOR = 75, 76  # of CUdevice_attribute

# The names that torch accepts in TORCH_CUDA_ARCH_LIST.
_GENERATIONS = {
    "volta": "7.0+PTX",
    "turing": "7.5+PTX",
    "ampere": "8.0 8.6+PTX",
    "ada": "8.9+PTX",
    "hopper": "9.0+PTX",
    "blackwell": "10.0 12.0+PTX",
}


class Target(NamedTuple):
    arch: int  # 90 for sm90
    ptx: bool = False  # also embed PTX, which the driver compiles for newer GPUs


class Driver(NamedTuple):
    """The NVIDIA driver of a machine with at least one visible GPU."""

    cuda_version: tuple[int, int]  # the newest CUDA that it runs
    archs: tuple[int, ...]


def parse_arch_list(text: str) -> tuple[Target, ...]:
    """Read a list such as "8.0;8.6 9.0a+PTX"."""
    named = re.sub("[a-z]+", lambda word: _GENERATIONS.get(word[0], word[0]), text.lower())
    ptx_by_arch: dict[int, bool] = {}
    for entry in re.findall(r"[^;,\s]+", named):
        match = re.fullmatch(r"(\d+)\.(\d)[af]?(\+ptx)?", entry, re.IGNORECASE)
        if not match:
            raise BuildError(
                f"TORCH_CUDA_ARCH_LIST holds {entry!r}; expected entries such as 8.0, 9.0 or "
                "12.0+PTX, separated by spaces or semicolons."
            )
        arch = int(match[1] + match[2])
        ptx_by_arch[arch] = ptx_by_arch.get(arch, False) or bool(match[3])
    return tuple(Target(*item) for item in sorted(ptx_by_arch.items()))


def gencode_flags(targets: Iterable[Target]) -> list[str]:
    return [
        f"-gencode=arch=compute_{arch},code={kind}_{arch}"
        for arch, ptx in targets
        for kind in (("sm", "compute") if ptx else ("sm",))
    ]


def find_driver() -> Driver | None:
    """Ask the driver which GPUs are visible; None if there is no driver or no GPU."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None

    def query(function: str, *arguments: int) -> int:
        value = ctypes.c_int()
        if status := getattr(cuda, function)(ctypes.byref(value), *arguments):
            raise BuildError(
                f"the NVIDIA driver answered {function} with error {status}. Set "
                "TORCH_CUDA_ARCH_LIST and CUDA_VISIBLE_DEVICES= to build without asking it."
            )
        return value.value

    if cuda.cuInit(0) != 0:
        return None
    devices = [query("cuDeviceGet", index) for index in range(query("cuDeviceGetCount"))]
    archs = {
        10 * query("cuDeviceGetAttribute", _COMPUTE_CAPABILITY_MAJOR, device)
        + query("cuDeviceGetAttribute", _COMPUTE_CAPABILITY_MINOR, device)
        for device in devices
    }
    version = query("cuDriverGetVersion")
    return Driver((version // 1000, version % 1000 // 10), tuple(sorted(archs))) if archs else None
