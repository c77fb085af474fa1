"""Writes the ninja file and runs it."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path

from build_support import BuildError
from build_support.config import Config
from build_support.dependencies import keep, keep_toolkit
from build_support.kernel_headers import write_kernel_headers
from build_support.ptxas import find_faults
from build_support.toolkit import TESTED_CUDA, Toolkit, find_toolkit, nvcc_command
from build_support.units import Planner, Unit
from build_support.wheels import cudnn_headers, missing_wheels

_EXPORTS = "csrc/bindings/exports.map"

# ptxas's statistics go to the report alone; warnings and errors are shown too.
_RULES = """\
rule cxx
  command = $ccache $cxx -MMD -MF $out.d $flags -c $in -o $out
  description = $out
  depfile = $out.d
  deps = gcc
rule nvcc
  command = $ccache $nvcc -MD -MF $out.d $flags -c $in -o $out 2> $report; status=$$?; $
      grep -Ev '^ptxas info|bytes stack frame' $report; exit $$status
  description = $out
  depfile = $out.d
  deps = gcc
rule link
  command = $cxx -shared $in $flags -o $out
  description = $out
"""


def build_extension(config: Config) -> Path:
    """Compile what has changed, and return the linked library."""
    if not shutil.which(compiler := _cxx(config)[0]):
        raise BuildError(f"there is no C++ compiler {compiler!r}. Install g++, or set CXX.")
    toolkit = find_toolkit(config)
    planner = _plan(config, toolkit)
    units = planner.units()
    library = planner.host_folder / "_C.so"
    script = config.root / planner.host_folder / "build.ninja"
    script.parent.mkdir(parents=True, exist_ok=True)
    script.write_text(_ninja_script(planner, units, library))
    write_kernel_headers(config.root, planner.cuda_folder)

    archs = ", ".join(f"sm{target.arch}" for target in config.targets) or "the CPU alone"
    print(f"te_attn: building {', '.join(planner.built_parts())} for {archs}", flush=True)
    command = [_find_ninja(), "-f", str(script), "-j", str(config.jobs)]
    # In depend mode ccache hashes the sources, not nvcc's preprocessed view of the device side.
    environment = {"CCACHE_DEPEND": "1", **os.environ}
    if subprocess.run(command, cwd=config.root, env=environment, check=False).returncode:
        raise BuildError("a compiler failed; its message is above.")
    if toolkit:
        check_hopper_code(config, toolkit, units)
    return config.root / library


def check_hopper_code(config: Config, toolkit: Toolkit, units: Iterable[Unit]) -> None:
    faults = [
        f"{unit.report}: {fault}"
        for unit in units
        if unit.is_hopper
        for fault in find_faults((config.root / unit.report).read_text())
    ]
    if not faults:
        return
    message = "ptxas made slow code for Hopper:\n  " + "\n  ".join(faults)
    # The kernels are tuned with one compiler. With another, slow is better than not installed.
    if config.strict and not config.debug and toolkit.version == TESTED_CUDA:
        raise BuildError(f"{message}\nSet TE_ATTN_BUILD_STRICT=0 to accept it.")
    print(f"te_attn: warning: {message}", file=sys.stderr)


def _plan(config: Config, toolkit: Toolkit | None) -> Planner:
    import pybind11

    if wheels := missing_wheels(config, toolkit):
        raise BuildError(f"parts of CUDA are missing. Run: pip install {shlex.join(wheels)}")
    python = Path(sysconfig.get_path("include"))
    if not (python / "Python.h").is_file():
        raise BuildError(f"{python} has no Python.h. Install Python's headers (python3-dev).")
    headers = cudnn_headers(toolkit) if "fused" in config.parts else []
    cudnn = [keep(header.folder, config.root) for header in headers if header.folder]
    bindings = keep(Path(pybind11.get_include()), config.root)
    if toolkit:
        toolkit = keep_toolkit(toolkit, config.root)
    return Planner(config, toolkit, [python, bindings], cudnn)


def _ninja_script(planner: Planner, units: list[Unit], library: Path) -> str:
    config, toolkit = planner.config, planner.toolkit
    lines = [
        f"builddir = {planner.cuda_folder}",
        f"ccache = {'ccache' if shutil.which('ccache') else ''}",
        f"cxx = {_words(_cxx(config))}",
        f"nvcc = {_words(nvcc_command(config, toolkit.nvcc) if toolkit else [])}",
        _RULES,
    ]
    for unit in units:
        if unit.is_cuda:
            lines += [f"build {unit.output} | {unit.report}: nvcc {unit.source}"]
            lines += [f"  report = {unit.report}"]
        else:
            lines += [f"build {unit.output}: cxx {unit.source}"]
        lines += [f"  flags = {_words(unit.flags)}"]
    objects = " ".join(str(unit.output) for unit in units)
    lines += [f"build {library}: link {objects} | {_EXPORTS}"]
    lines += [f"  flags = {_words(_link_flags(config, toolkit))}", ""]
    return "\n".join(lines)


def _link_flags(config: Config, toolkit: Toolkit | None) -> list[str]:
    flags = [f"-Wl,--version-script={_EXPORTS}", "-pthread", *["-s"] * (not config.debug)]
    if toolkit:
        flags += [f"-L{folder}" for folder in toolkit.library_dirs] + ["-lcudart_static", "-lrt"]
    return [*flags, "-ldl", *shlex.split(os.environ.get("LDFLAGS", ""))]


def _cxx(config: Config) -> tuple[str, ...]:
    return config.cxx or ("c++",)


def _words(words: Iterable[str | Path]) -> str:
    return shlex.join(map(str, words)).replace("$", "$$")


def _find_ninja() -> str:
    beside_python = shutil.which("ninja", path=sysconfig.get_path("scripts"))
    if ninja := beside_python or shutil.which("ninja"):
        return ninja
    raise BuildError("ninja is missing. Run: pip install ninja")
