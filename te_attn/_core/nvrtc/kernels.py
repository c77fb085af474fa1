"""Compiles the kernels that the extension asks for, or finds them on disk."""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache

from te_attn._core import extension
from te_attn._core.nvrtc import compiler, disk_cache

_logger = logging.getLogger("DotProductAttention")
_sets: dict[str, tuple[int, str]] = {}


def kernel_set(arch: int, prelude: str = "") -> str:
    """Names the kernels for an architecture whose programs begin with `prelude`."""
    name = f"sm{arch}-{_digest(prelude)}"
    _sets[name] = arch, prelude
    return name


def compile_kernels(name: str, sources: Sequence[tuple[str, str]]) -> list[tuple[str, bytes]]:
    """The symbol and cubin for each program and kernel. The extension calls this."""
    arch, prelude = _sets[name]
    with ThreadPoolExecutor() as pool:
        binaries = pool.map(lambda pair: _binary(arch, prelude + pair[0], pair[1]), sources)
        return [(binary.symbol, binary.cubin) for binary in binaries]


def _binary(arch: int, source: str, kernel: str) -> compiler.Binary:
    target = f"sm_{arch}" + "a" * (arch == 90)
    options = [f"-arch={target}", "-std=c++20", "-default-device", "-Xptxas=-v"]
    options += ["--no-cache"] * (compiler.version() >= (12, 9))  # the driver's, beside ours
    key = _digest((source, kernel, options, _headers(), compiler.version()))
    with disk_cache.turn_to_compile(key):
        if binary := disk_cache.load(key):
            return binary
        _logger.info("Compiling %s", kernel)
        binary = compiler.compile_kernel(source, kernel, _headers(), options)
        _logger.debug("%s", binary.log)
        disk_cache.store(key, binary)
        return binary


@cache
def _headers() -> dict[str, str]:
    return extension.part("flash").headers()


def _digest(description: object) -> str:
    return hashlib.sha256(repr(description).encode()).hexdigest()
