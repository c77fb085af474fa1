"""The timings that tuning has made on this machine, kept on disk.

Each bucket of problems has a file of its own, replaced in one step. So processes need no lock, and
none can undo another's work.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
import shutil
import uuid
from pathlib import Path
from typing import Any

import torch

from te_attn._core.cache_root import cache_root
from te_attn._core.device import Device
from te_attn._core.problem import Problem
from te_attn._core.selection.ranking import Timings
from te_attn._core.selection.traits import Traits
from te_attn._torch.warn import warn
from te_attn._version import __version__

_FORMAT = 1
_LONGEST_MICROSECONDS = 1e12

# A bucket is read from disk once, so that another process cannot change a choice in mid-run.
_known: dict[tuple[Path, str], Timings] = {}


def cache_folder(device: Device) -> Path:
    """One for each kind of device, version of cuDNN and version of te_attn."""
    if device.kind == "cuda":
        hardware = f"{device.name}-{device.multiprocessors}sms-cudnn{device.cudnn_version}"
    else:
        hardware = f"cpu-{torch.backends.cpu.get_cpu_capability()}-{torch.get_num_threads()}threads"
    name = re.sub(r"[^\w.]+", "-", f"{hardware}-te_attn{__version__}")
    return cache_root() / f"tuning-v{_FORMAT}" / name


def bucket_of(problem: Problem) -> str:
    """Problems with the same name are timed once for all."""
    traits = Traits.of(problem)
    widths = [f"width{_power_of_two(bound + 1)}" for bound in problem.window if bound > 0]
    return " ".join(
        [
            "train" if problem.needs_grad else "forward",
            problem.dtype,
            problem.q_format,
            f"d{problem.head_qk}/{problem.head_v}",
            f"group{problem.heads // problem.kv_heads}",
            f"queries{_power_of_two(problem.seq_q)}",
            f"keys{_power_of_two(traits.keys)}",
            f"rows{_power_of_two(traits.rows)}",
            *traits.features,
            *widths,
            *["dbias"] * problem.needs_bias_grad,
        ]
    )


def _power_of_two(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def recall(problem: Problem, device: Device, reread: bool = False) -> Timings:
    """Empty if the bucket is untuned. Deterministic runs choose alike on every machine."""
    if problem.deterministic:
        return {}
    key = cache_folder(device), bucket_of(problem)
    if key not in _known or (reread and not _known[key]):
        _known[key] = _read(*key)
    return _known[key]


def store(problem: Problem, device: Device, timings: Timings) -> None:
    folder, bucket = key = cache_folder(device), bucket_of(problem)
    _known[key] = timings
    draft = folder / f".{uuid.uuid4().hex}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        draft.write_text(json.dumps({"bucket": bucket, "microseconds": timings}) + "\n")
        draft.replace(_file(folder, bucket))
    except OSError as error:
        warn(f"te_attn cannot save its tuning in {folder}: {error.strerror}")


def clear(device: Device) -> None:
    forget()
    if (folder := cache_folder(device)).exists():
        shutil.rmtree(folder)


def forget() -> None:
    _known.clear()


def _file(folder: Path, bucket: str) -> Path:
    return folder / f"{hashlib.sha256(bucket.encode()).hexdigest()[:16]}.json"


def _read(folder: Path, bucket: str) -> Timings:
    path = _file(folder, bucket)
    if not os.path.exists(path):
        return {}
    try:
        record = json.loads(path.read_text())
        timings = record["microseconds"]
        if record["bucket"] != bucket or not all(map(_is_timing, timings.values())):
            raise ValueError("it holds something else")
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        warn(f"te_attn is ignoring the damaged tuning file {path}: {error}")
        return {}
    return timings


def _is_timing(value: Any) -> bool:
    return value is None or (type(value) in (int, float) and 0 < value < _LONGEST_MICROSECONDS)
