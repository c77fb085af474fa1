"""The device and the rows that `bench` and `tune` run on."""

from __future__ import annotations

import argparse
import os
from collections.abc import Sequence

import torch

from te_attn._bench.rows import find_rows
from te_attn._bench.workload import Workload
from te_attn._cli.shape import is_given, workload


def choose_device(arguments: argparse.Namespace) -> torch.device:
    if arguments.device == "cuda" and not torch.cuda.is_available():
        raise ValueError("--device is cuda, but torch sees no GPU")
    return torch.device(arguments.device or ("cuda" if torch.cuda.is_available() else "cpu"))


def choose_rows(
    arguments: argparse.Namespace, device: torch.device, usual: Sequence[str], seed: int = 0
) -> list[Workload]:
    """The shape that the flags give, else the rows that are named, else the usual ones."""
    on_gpu = device.type == "cuda"
    if not is_given(arguments):
        rows = find_rows(arguments.rows or (usual if on_gpu else ["cpu"]), seed)
        large = [row.name for row in rows if row.group not in ("cpu", "host")]
        if large and not on_gpu and not arguments.device:
            raise ValueError(f"{large[0]} is sized for a GPU; add --device cpu to run it anyway")
        return rows
    if arguments.rows:
        raise ValueError("name rows or give a shape, not both")
    row = workload(arguments, on_gpu)
    if row.lengths and row.seq_q != row.seq_kv:
        raise ValueError("a padded or thd shape has as many keys as queries: leave out --kv-len")
    _check_fits(row, device)
    return [row]


def _check_fits(row: Workload, device: torch.device) -> None:
    if device.type == "cuda":
        memory = torch.cuda.get_device_properties(device).total_memory
    else:
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    needed = row.input_elements * getattr(torch, row.dtype).itemsize
    if 2 * needed > memory:  # the results are as large again
        raise ValueError(
            f"this shape needs {2 * needed / 2**30:.3g} GiB for its inputs and results, and the "
            f"{device.type} device has {memory / 2**30:.3g}"
        )
