"""What to build, as the environment and the machine say."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from build_support import ROOT, BuildError
from build_support.targets import Driver, Target, find_driver, parse_arch_list

PART_FOLDERS = {"unfused": "unfused", "flash_cpu": "flash/cpu", "fused": "fused", "flash": "flash"}
_TENSOR_CORE_PARTS = ("fused", "flash")
_BYTES_PER_JOB = 2 << 30


@dataclass(frozen=True)
class Config:
    targets: tuple[Target, ...] = ()  # empty for a build for the CPU alone
    wanted_parts: tuple[str, ...] = tuple(PART_FOLDERS)
    wanted_kernels: tuple[str, ...] = ()  # of flash's instances, such as "bf16.d128"; empty for all
    builds_kernels: bool = True  # or else all the attention kernels are left to NVRTC
    as_sm80: bool = False  # Hopper gets the code that Ampere would, so that it can be tested there
    driver: Driver | None = None
    cxx: tuple[str, ...] = ()  # empty leaves the system's compiler, and nvcc its own choice
    debug: bool = False
    strict: bool = True  # slow Hopper code stops the build
    jobs: int = 1
    root: Path = ROOT

    def __post_init__(self) -> None:
        if self.as_sm80 and self.targets != (Target(90),):
            raise BuildError(
                "TE_ATTN_BUILD_AS_SM80=1 builds for Hopper alone; set TORCH_CUDA_ARCH_LIST=9.0."
            )

    @classmethod
    def from_environment(cls, environ: Mapping[str, str] = os.environ) -> Config:
        driver = find_driver()
        present = tuple(Target(arch) for arch in driver.archs) if driver else ()
        return cls(
            targets=parse_arch_list(environ.get("TORCH_CUDA_ARCH_LIST", "")) or present,
            wanted_parts=_parse_parts(environ.get("TE_ATTN_BUILD_PARTS", "")),
            wanted_kernels=_names(environ.get("TE_ATTN_BUILD_KERNELS", "")),
            builds_kernels=environ.get("TE_ATTN_BUILD_AHEAD") != "0",
            as_sm80=environ.get("TE_ATTN_BUILD_AS_SM80") == "1",
            driver=driver,
            cxx=tuple(shlex.split(environ.get("CXX", ""))),
            debug=environ.get("TE_ATTN_BUILD_DEBUG") == "1",
            strict=environ.get("TE_ATTN_BUILD_STRICT") != "0",
            jobs=_parse_jobs(environ.get("MAX_JOBS", "")),
        )

    @property
    def tensor_core_targets(self) -> tuple[Target, ...]:
        return tuple(target for target in self.targets if target.arch >= 80)

    @property
    def parts(self) -> tuple[str, ...]:
        """The wanted parts that these targets can run."""
        return tuple(
            part
            for part in self.wanted_parts
            if self.sources(PART_FOLDERS[part], "*.cpp")
            and (self.tensor_core_targets or part not in _TENSOR_CORE_PARTS)
        )

    def sources(self, folder: str, pattern: str) -> list[Path]:
        """Files of a folder of csrc, relative to the root so that checkouts share a ccache."""
        found = (self.root / "csrc" / folder).glob(pattern)
        return sorted(path.relative_to(self.root) for path in found)


def _names(text: str) -> tuple[str, ...]:
    return tuple(re.findall(r"[^;,\s]+", text))


def _parse_parts(text: str) -> tuple[str, ...]:
    names = _names(text)
    for name in names:
        if name not in PART_FOLDERS:
            raise BuildError(
                f"TE_ATTN_BUILD_PARTS holds {name!r}; expected some of {', '.join(PART_FOLDERS)}."
            )
    return tuple(part for part in PART_FOLDERS if part in names or not names)


def _parse_jobs(text: str) -> int:
    if not text:
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        return max(1, min(len(os.sched_getaffinity(0)), memory // _BYTES_PER_JOB))
    if not text.isdecimal() or int(text) == 0:
        raise BuildError(f"MAX_JOBS is {text!r}; expected a positive whole number.")
    return int(text)
