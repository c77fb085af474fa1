"""The `tune` command."""

from __future__ import annotations

import argparse
import os
from collections.abc import Iterator
from pathlib import Path

import torch

from te_attn._bench.activations import NoActivationsError
from te_attn._bench.case import Case
from te_attn._bench.contestants import ours
from te_attn._bench.entry import Call, environment
from te_attn._bench.ranking import ranking_rows, time_rows
from te_attn._bench.report import format_table
from te_attn._bench.workload import Workload
from te_attn._cli import shape, targets
from te_attn._cli.progress import Progress
from te_attn._core.selection import measured
from te_attn._core.selection.traits import Traits
from te_attn._torch import devices
from te_attn._torch.selection import tuning
from te_attn._torch.selection.choices import choose, current_settings

_USUAL_GROUPS = ("dense", "short", "regular", "irregular")
_MOST_PROCESSES = 12  # each holds a CUDA context and a row's tensors


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("rows", nargs="*", help=f"of the benchmark; default: {' '.join(_USUAL_GROUPS)}")
    add("--device", choices=("cuda", "cpu"), help="default: the GPU, if there is one")
    add("--clear", action="store_true", help="delete this device's timings and stop")
    add(
        "--ranking",
        type=Path,
        metavar="FILE",
        help="for maintainers: measure the Hopper ranking that te_attn ships, into this file",
    )
    shape.add_arguments(parser, "a shape of your own, in place of rows")


def run(arguments: argparse.Namespace) -> int:
    if arguments.ranking:
        _write_ranking(arguments.ranking)
        return 0
    device = targets.choose_device(arguments)
    description = devices.describe(device)
    if arguments.clear:
        tuning.clear(description)
        print(f"Cleared {tuning.cache_folder(description)}")
        return 0
    if current_settings().deterministic or "deterministic" in arguments:
        raise ValueError(
            "deterministic calls are never tuned, so that they choose alike everywhere"
        )
    lines = [["row", "mode", "choice", "reason"]]
    progress = Progress()
    rows = targets.choose_rows(arguments, device, _USUAL_GROUPS)
    for row in progress.over(rows, len(rows)):
        progress.show(row.name)
        if not row.deterministic:
            lines += _tune(row, device)
    print(format_table(lines, align=str.ljust))
    print(f"\nTimings are kept in {tuning.cache_folder(description)}")
    return 0


def _tune(row: Workload, device: torch.device) -> Iterator[list[str]]:
    try:
        case = Case(row, device)
    except NoActivationsError as error:
        yield [row.name, "", "skipped", str(error)]
        return
    for mode in row.modes:
        call = Call(case, ours(None, case), train=mode == "train")
        with environment(TE_ATTN_AUTOTUNE="1"), call.context():
            call.entry.attend(*call.qkv)
        selection = choose(row.problem(call.train), case.q.device, current_settings())
        yield [row.name, mode, selection.backend, selection.reason]


def _write_ranking(path: Path) -> None:
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise ValueError(f"cannot write the file {path}")
    rows = ranking_rows()
    print(f"Building plans for {len(rows)} problems; nothing else should use the GPU.", flush=True)
    gpu, times = time_rows(rows, min(len(os.sched_getaffinity(0)), _MOST_PROCESSES))
    traits = [Traits.of(row.problem(train=True)) for row in rows]
    about = {
        "device": gpu.name.removeprefix("NVIDIA "),
        "cuDNN": gpu.cudnn_version,
        "torch": str(torch.__version__),
        "command": "python -m te_attn tune --ranking te_attn/_core/selection/hopper_ranking.json",
    }
    path.write_text(measured.as_text(about, zip(traits, times, strict=True)))
    print(f"Wrote {path}")
