"""Which source files are compiled, and with which flags."""

from __future__ import annotations

import os
import platform
import shlex
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from build_support import BuildError
from build_support.config import Config
from build_support.targets import Target, gencode_flags
from build_support.toolkit import Toolkit

ELEMENTS = {"fp16": "__half", "bf16": "__nv_bfloat16"}
# Of q and k, and of v, for each family's folder. A head runs in the smallest kernel that holds it.
HEAD_SIZES = {
    "sm80": ((32, 32), (64, 64), (128, 128), (192, 128), (256, 256)),
    "sm90": (*((size, size) for size in (32, 48, 64, 80, 96, 128, 160, 192, 256)), (192, 128)),
}
FORWARD_ONLY_HEAD_SIZES = {"sm80": ((576, 256),), "sm90": ((512, 256), (576, 256))}
ISA_FLAGS = {
    "avx2": ("-mavx2", "-mfma", "-mf16c"),
    "avx512": ("-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mfma", "-mf16c"),
}

_CXX_FLAGS = ("-O3", "-fPIC", "-fvisibility=hidden", "-fno-math-errno", "-pthread", "-Wall")
_NVCC_FLAGS = (
    "-O3",
    "--expt-relaxed-constexpr",
    "-Xcompiler=-fPIC,-fvisibility=hidden",
    "-Xfatbin=-compress-all",
    "-Xptxas=-v",
)
# The cuDNN frontend is slow to compile, and only builds graphs.
_FRONTEND_FLAGS = (
    "-O1",
    "-DNV_CUDNN_FRONTEND_USE_DYNAMIC_LOADING",
    "-DCUDNN_FRONTEND_SKIP_JSON_LIB",
)
_HOPPER_GENCODE = "-gencode=arch=compute_90a,code=sm_90a"
_AMPERE_ON_HOPPER_GENCODE = "-gencode=arch=compute_80,code=sm_90"


class Unit(NamedTuple):
    """One run of the compiler."""

    source: Path
    output: Path
    flags: tuple[str, ...]

    @property
    def is_cuda(self) -> bool:
        return self.source.suffix == ".cu"

    @property
    def is_hopper(self) -> bool:
        return _HOPPER_GENCODE in self.flags

    @property
    def instance(self) -> str:
        """Its element type and head size, such as "bf16.d128"; empty if it is compiled once."""
        return self.output.stem.partition(".")[2]

    @property
    def report(self) -> Path:
        """Where ptxas's account of registers and spills is kept."""
        return self.output.with_suffix(".ptxas")


class Planner:
    """Lists the units of one configuration."""

    def __init__(
        self,
        config: Config,
        toolkit: Toolkit | None = None,
        python_includes: Sequence[Path] = (),
        cudnn_includes: Sequence[Path] = (),
    ) -> None:
        self.config = config
        self.toolkit = toolkit
        self.includes = [*python_includes, *(toolkit.include_dirs if toolkit else ())]
        self.cudnn_includes = cudnn_includes
        name = "-".join(f"sm{target.arch}" for target in config.targets) or "cpu"
        # CUDA objects include no Python header, so all Python versions share them.
        self.cuda_folder = Path(
            "build", name + "-as-sm80" * config.as_sm80 + "-debug" * config.debug
        )
        self.host_folder = self.cuda_folder / sysconfig.get_config_var("SOABI")
        # Code for compute_80 cannot wait for the previous kernel, so it must not be started early.
        # Flash starts kernels early only in a build that has the sm90 family.
        has_hopper = any(target.arch == 90 for target in config.targets) and not config.as_sm80
        self.hopper_sources = config.sources("flash/sm90", "*.cu") if has_hopper else []

    def units(self) -> list[Unit]:
        """In link order."""
        parts = {
            "unfused": self._unfused,
            "fused": self._fused,
            "flash": self._flash,
            "flash_cpu": self._flash_cpu,
        }
        units = list(self._bindings())
        # Of several copies of an inline function the linker keeps the first, which must run on
        # every processor. So flash_cpu, whose last units use newer instructions, comes last.
        for name, list_units in parts.items():
            if name in self.config.parts:
                units += list_units()
        return self._wanted(units)

    def built_parts(self) -> list[str]:
        """As `Device.built` names them."""
        parts = [part for part in self.config.parts if part != "flash"]
        if "flash" in self.config.parts:
            parts += ["flash_sm80"] * bool(self.config.sources("flash/sm80", "*.cu"))
            parts += ["flash_sm90"] * bool(self.hopper_sources)
        return parts

    def _wanted(self, units: list[Unit]) -> list[Unit]:
        known = dict.fromkeys(unit.instance for unit in units if unit.instance)
        wanted = self.config.wanted_kernels or known
        if known and (unknown := [name for name in wanted if name not in known]):
            raise BuildError(
                f"TE_ATTN_BUILD_KERNELS holds {unknown[0]!r}; expected some of {', '.join(known)}."
            )
        return [unit for unit in units if not unit.instance or unit.instance in wanted]

    def _gencodes(self, targets: Sequence[Target]) -> list[str]:
        return [_AMPERE_ON_HOPPER_GENCODE] if self.config.as_sm80 else gencode_flags(targets)

    def _bindings(self) -> Iterator[Unit]:
        major, minor = self.toolkit.version if self.toolkit else (0, 0)
        targets = self.config.targets
        description = (
            f'-DTE_ATTN_PARTS="{" ".join(self.built_parts())}"',
            "-DTE_ATTN_BINARY_ARCHS=" + ",".join(str(arch) for arch, _ in targets),
            "-DTE_ATTN_PTX_ARCHS=" + ",".join(str(arch) for arch, ptx in targets if ptx),
            f"-DTE_ATTN_CUDA_VERSION={1000 * major + 10 * minor}",
        )
        for source in self.config.sources("bindings", "*.cpp"):
            yield self._host(source, *(description if source.stem == "build_info" else ()))

    def _unfused(self) -> Iterator[Unit]:
        yield from map(self._host, self.config.sources("unfused", "*.cpp"))
        if self.config.targets:
            for source in self.config.sources("unfused", "*.cu"):
                yield self._cuda(source, *self._gencodes(self.config.targets))

    def _fused(self) -> Iterator[Unit]:
        for source in self.config.sources("fused", "*.cpp"):
            yield self._host(source, *_FRONTEND_FLAGS, first_includes=self.cudnn_includes)
        for source in self.config.sources("fused", "*.cu"):
            yield self._cuda(source, *self._gencodes(self.config.tensor_core_targets))

    def _flash(self) -> Iterator[Unit]:
        gencodes = self._gencodes(self.config.tensor_core_targets)
        families = ["-DTE_ATTN_WITH_SM90"] * bool(self.hopper_sources)
        for source in self.config.sources("flash/sliced", "*.cpp"):
            yield self._host(source)
        for source in self.config.sources("flash/sliced", "*.cu"):  # a list, with no device code
            yield self._cuda(source, *gencodes[:1])
        for source in self.config.sources("flash", "*.cpp"):
            yield self._host(source, *families, f"-I{self.cuda_folder}")
        for source in self.config.sources("flash/support", "*.cu"):
            yield self._cuda(source, *gencodes)
        for source in self.config.sources("flash/sm80", "*.cu"):
            yield from self._instances(source, *gencodes)
        for source in self.hopper_sources:
            yield from self._instances(source, _HOPPER_GENCODE)

    def _flash_cpu(self) -> Iterator[Unit]:
        sources = self.config.sources("flash/cpu", "*.cpp")
        isa_of = {source: source.stem.rpartition("_")[2] for source in sources}
        yield from (self._host(source) for source in sources if isa_of[source] not in ISA_FLAGS)
        if platform.machine() == "x86_64":
            for isa, flags in ISA_FLAGS.items():
                yield from (self._host(path, *flags) for path in sources if isa_of[path] == isa)

    def _instances(self, source: Path, *flags: str) -> Iterator[Unit]:
        """A *_kernels.cu file is compiled once for each element type and head size."""
        if not source.stem.endswith("_kernels"):
            yield self._cuda(source, *flags)
            return
        flags += ("-DTE_ATTN_BUILD_NO_KERNELS",) * (not self.config.builds_kernels)
        family, is_forward = source.parent.name, source.stem == "forward_kernels"
        sizes = HEAD_SIZES[family] + FORWARD_ONLY_HEAD_SIZES[family] * is_forward
        for dtype, element in ELEMENTS.items():
            for head_qk, head_v in sizes:
                yield self._cuda(
                    source,
                    *flags,
                    f"-DTE_ATTN_ELEMENT={element}",
                    f"-DTE_ATTN_HEAD_QK={head_qk}",
                    f"-DTE_ATTN_HEAD_V={head_v}",
                    instance=f".{dtype}.d{head_qk}" + f"-{head_v}" * (head_v != head_qk),
                )

    def _host(self, source: Path, *flags: str, first_includes: Sequence[Path] = ()) -> Unit:
        extra = shlex.split(os.environ.get("CXXFLAGS", ""))
        includes = _include_flags([*first_includes, *self.includes])
        flags = (*self._common(), *_CXX_FLAGS, *includes, *flags, *extra)
        return Unit(source, self.host_folder / source.relative_to("csrc").with_suffix(".o"), flags)

    def _cuda(self, source: Path, *flags: str, instance: str = "") -> Unit:
        output = self.cuda_folder / source.relative_to("csrc").with_suffix(f"{instance}.o")
        lines = ["-lineinfo"] * self.config.debug
        return Unit(source, output, (*self._common(), *_NVCC_FLAGS, *lines, *flags))

    def _common(self) -> list[str]:
        flags = ["-std=c++17", "-Icsrc"]
        flags += ["-DTE_ATTN_WITH_CUDA"] * bool(self.config.targets)
        return flags + ["-DTE_ATTN_DEBUG"] * self.config.debug


def _include_flags(folders: Sequence[Path]) -> list[str]:
    # Naming /usr/include again would break the standard library's #include_next.
    return [f"-isystem{folder}" for folder in folders if folder != Path("/usr/include")]
