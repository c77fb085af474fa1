"""NVIDIA's run-time compiler, which comes with torch's and JAX's CUDA wheels."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Mapping, Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from functools import cache
from typing import Any, NamedTuple

from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

_OLDEST = (12, 6)


class Binary(NamedTuple):
    symbol: str
    cubin: bytes
    log: str = ""


def compiles_for(arch: int) -> bool:
    return refusal(arch) is None


def refusal(arch: int) -> str | None:
    """Why no kernel can be compiled for an architecture, or None if one can."""
    if os.environ.get("TE_ATTN_NVRTC") == "0":
        return "TE_ATTN_NVRTC=0"
    if _library() is None:
        return "its library was not found"
    if version() < _OLDEST:
        return "{}.{} is older than {}.{}".format(*version(), *_OLDEST)
    count = c_int()
    _call("GetNumSupportedArchs", byref(count))
    archs = (c_int * count.value)()
    _call("GetSupportedArchs", archs)
    return None if arch in archs else "{}.{} does not know sm{}".format(*version(), arch)


def version() -> tuple[int, int]:
    major, minor = c_int(), c_int()
    _call("Version", byref(major), byref(minor))
    return major.value, minor.value


def compile_kernel(
    source: str, kernel: str, headers: Mapping[str, str], options: Sequence[str]
) -> Binary:
    """`kernel` is the C++ expression that names it. Other threads run meanwhile."""
    program, symbol = c_void_p(), c_char_p()
    includes = len(headers), _strings([*headers.values()]), _strings([*headers])
    _call("CreateProgram", byref(program), source.encode(), b"kernel.cu", *includes)
    try:
        _call("AddNameExpression", program, kernel.encode())
        failed = _library().nvrtcCompileProgram(program, len(options), _strings(options))
        log = _read("ProgramLog", program).decode(errors="replace").rstrip("\0")
        if failed:
            remedy = "TE_ATTN_NVRTC=0 keeps te_attn to the kernels that were built"
            raise RuntimeError(f"NVRTC could not compile {kernel}. {remedy}.\n{log}")
        _call("GetLoweredName", program, kernel.encode(), byref(symbol))
        return Binary((symbol.value or b"").decode(), _read("CUBIN", program), log)
    finally:
        _call("DestroyProgram", byref(program))


@cache
def _library() -> Any:
    try:
        library = ctypes.CDLL(load_nvidia_dynamic_lib("nvrtc").abs_path)
    except DynamicLibNotFoundError:
        return None
    library.nvrtcGetErrorString.restype = c_char_p
    return library


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), f"nvrtc{name}")(*arguments):
        raise RuntimeError(f"nvrtc{name}: {_library().nvrtcGetErrorString(status).decode()}")


def _read(what: str, program: c_void_p) -> bytes:
    size = c_size_t()
    _call(f"Get{what}Size", program, byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    _call(f"Get{what}", program, buffer)
    return buffer.raw


def _strings(texts: Sequence[str]) -> Any:
    return (c_char_p * len(texts))(*(text.encode() for text in texts))
