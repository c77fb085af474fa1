"""The description of a device and of what this build can run on it, as plain data."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Device:
    """A real or made-up device."""

    kind: str  # "cuda" or "cpu"
    name: str = ""
    arch: int = 0  # compute capability as in sm90; 0 on the CPU
    shared_memory: int = 0  # most bytes per block, opted in
    multiprocessors: int = 0
    cudnn_version: int = 0  # 91900 for 9.19.0; 0 if there is none
    # Parts of the extension with code for this device: "unfused", "fused", "flash_sm80",
    # "flash_sm90", "flash_cpu".
    built: frozenset[str] = frozenset()
