"""The `info` command."""

from __future__ import annotations

import argparse
import json
import os
import platform
from pathlib import Path
from typing import Any

import torch

from te_attn._core import extension
from te_attn._core.cache_root import cache_root
from te_attn._core.device import Device
from te_attn._core.nvrtc import compiler
from te_attn._core.problem import Problem
from te_attn._core.rules import BACKENDS
from te_attn._torch import devices
from te_attn._version import __version__

_ORDINARY_CALL = Problem(
    dtype="float16", batch=1, heads=8, kv_heads=8, head_qk=64, head_v=64, seq_q=1024, seq_kv=1024
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the same as JSON")


def run(arguments: argparse.Namespace) -> int:
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    present = [*gpus * torch.cuda.is_available(), torch.device("cpu")]
    facts = {
        "te_attn": f"{__version__} in {Path(__file__).parents[1]}",
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "build": _build(),
        **{str(device): _device(devices.describe(device)) for device in present},
        "variables": {
            name: value
            for name, value in sorted(os.environ.items())
            if name.startswith(("NVTE_", "TE_ATTN_"))
        },
    }
    print(json.dumps(facts, indent=2) if arguments.json else _as_text(facts))
    return int(bool(extension.load_error))


def _build() -> dict[str, str]:
    build = extension.part("build")
    if build is None:
        return {"error": extension.load_error}
    code = [f"sm{arch}" for arch in build.binary] + [f"PTX for sm{arch}+" for arch in build.ptx]
    facts = {"parts": ", ".join(build.parts), "GPU code": ", ".join(code) or "none"}
    if build.cuda_version:
        facts["CUDA"] = f"{build.cuda_version // 1000}.{build.cuda_version % 1000 // 10}"
    return facts | ({"debug": "yes"} if build.debug else {})


def _device(device: Device) -> dict[str, str]:
    """The device, and what each backend says to an ordinary call on it."""
    facts = {}
    if device.kind == "cuda":
        facts["name"] = f"{device.name} ({device}), {device.shared_memory // 1024} KB shared memory"
        facts["cuDNN"] = str(device.cudnn_version or "none")
        facts["NVRTC"] = _nvrtc(device.arch)
    for name in sorted(BACKENDS):
        refusals = BACKENDS[name].refusals(_ORDINARY_CALL, device)
        facts[name] = f"unavailable, as {refusals[0]}" if refusals else "available"
    return facts


def _nvrtc(arch: int) -> str:
    if reason := compiler.refusal(arch):
        return f"unavailable, as {reason}"
    return "{}.{}, with its cache in {}".format(*compiler.version(), cache_root())


def _as_text(facts: dict[str, Any], indent: str = "") -> str:
    width = max(map(len, facts))
    return "\n".join(
        f"{name}\n{_as_text(value, '  ')}"
        if isinstance(value, dict)
        else f"{indent}{name:{width}}  {value}"
        for name, value in facts.items()
        if value
    )
