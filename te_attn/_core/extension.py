"""Access to the compiled extension, and to what it can do on a device."""

from __future__ import annotations

import importlib
from functools import lru_cache
from typing import Any

from te_attn._core.device import parts_for, runs_binary
from te_attn._core.nvrtc.compiler import compiles_for
from te_attn._core.problem import Problem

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


def built_parts(arch: int) -> frozenset[str]:
    """The parts of this build that have code for a GPU, or for the CPU if `arch` is 0."""
    if _C is None:
        return frozenset()
    if arch == 0:
        return parts_for(0).intersection(_C.build.parts)
    cuda = _C.build.cuda_version
    binary = [target for target in _C.build.binary if runs_binary(arch, target, cuda)]
    targets = [target for target in binary + _C.build.ptx if target <= arch]
    compiled = frozenset().union(*map(parts_for, targets))
    parts = parts_for(arch).intersection(_C.build.parts, compiled)
    return parts | {"flash_nvrtc"} if "flash_sm80" in parts and compiles_for(arch) else parts
