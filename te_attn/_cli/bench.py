"""The `bench` command."""

from __future__ import annotations

import argparse
import importlib.util
import os
import shlex
import sys
import tempfile
from pathlib import Path
from typing import Any, NoReturn

import torch

from te_attn._bench import report
from te_attn._bench.contestants import CONTESTANTS
from te_attn._bench.plot import save_plot
from te_attn._bench.results import Results
from te_attn._bench.rows import GROUPS, all_rows, find_rows
from te_attn._bench.runner import DeviceLostError, Session, Task
from te_attn._bench.workers import measure_in_turns
from te_attn._bench.workload import MODES, Workload
from te_attn._cli import shape, targets
from te_attn._cli.progress import Progress
from te_attn._version import __version__

_MOST_THREADS = 4096


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("rows", nargs="*", help=f"groups ({', '.join(GROUPS)}), row names or globs")
    add("--list", action="store_true", help="name the rows and stop")
    add("--seed", type=int, default=0, help="draws the field-random rows (default: 0)")
    add("-c", "--contestants", type=_contestants, help=f"some of {','.join(CONTESTANTS)}")
    add("--mode", choices=MODES, help="default: both")
    add("--device", choices=("cuda", "cpu"), help="default: the GPU, if there is one")
    add("--threads", type=shape.positive, help="for the CPU; default: torch's")
    add("--rounds", type=shape.positive, default=3, help="turns of each contestant (default: 3)")
    add("--calls", type=shape.positive, default=5, help="timed calls in a turn (default: 5)")
    add("--jobs", type=shape.positive, default=1, help="processes that compile at once")
    add("--check-only", action="store_true", help="check the results and time nothing")

    add = parser.add_argument_group("output").add_argument
    add("--json", type=Path, metavar="FILE", help="save the results after every row")
    add("--resume", action="store_true", help="keep what --json holds, and measure the rest")
    add("--load", type=Path, metavar="FILE", help="show saved results and measure nothing")
    add("--plot", type=Path, metavar="FILE", help="draw the results; needs matplotlib")
    add("--unit", choices=report.UNITS, help="default: tflops for the dense grid, else us")
    add("--markdown", action="store_true", help="print the tables as Markdown")
    shape.add_arguments(parser, "a shape of your own, in place of rows")


def run(arguments: argparse.Namespace) -> int:
    if arguments.list:
        print(report.format_table([_describe(row) for row in all_rows(arguments.seed)]))
        return 0
    _check_outputs(arguments)
    results = _load(arguments) if arguments.load else _measure(arguments)
    unit = arguments.unit or ("error" if arguments.check_only else None)
    print(report.render(results, unit, arguments.markdown))
    if arguments.plot and results.measurements:
        save_plot(results, arguments.plot)
    return int(any(measurement.is_fault for measurement in results.measurements))


def _contestants(text: str) -> list[str]:
    names = list(dict.fromkeys(text.lower().split(",")))
    for name in names:
        if name not in CONTESTANTS:
            raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(CONTESTANTS)}")
    return names


def _describe(row: Workload) -> list[str]:
    sizes = f"{row.batch} × {row.seq_q} × {row.seq_kv}", f"{row.heads}/{row.kv_heads} heads"
    features = ", ".join([row.mask_type, *sorted(row.features - {"padding", "mask"})])
    return [row.name, row.group, *sizes, f"d{row.head_qk}", row.dtype, features]


def _check_outputs(arguments: argparse.Namespace) -> None:
    """Before the measuring, so that none of it is lost."""
    if arguments.resume and not arguments.json:
        raise ValueError("--resume needs --json")
    if arguments.plot and not importlib.util.find_spec("matplotlib"):
        raise ValueError("--plot needs matplotlib: pip install matplotlib")
    if arguments.plot and arguments.plot.suffix not in (".png", ".svg", ".pdf"):
        raise ValueError(f"--plot must end in .png, .svg or .pdf, got {arguments.plot}")
    for path in filter(None, (arguments.json, arguments.plot)):
        if path.is_dir() or not os.access(path.parent, os.W_OK):
            raise ValueError(f"cannot write the file {path}")


def _load(arguments: argparse.Namespace) -> Results:
    results = Results.load(arguments.load)
    rows = {row.name for row in find_rows(arguments.rows, arguments.seed)}
    results.measurements = [
        measurement
        for measurement in results.measurements
        if (not rows or measurement.row in rows)
        and measurement.contestant in (arguments.contestants or CONTESTANTS)
        and arguments.mode in (None, measurement.mode)
    ]
    return results


def _measure(arguments: argparse.Namespace) -> Results:
    device = targets.choose_device(arguments)
    if arguments.threads:
        if arguments.threads > _MOST_THREADS:
            raise ValueError(f"--threads is at most {_MOST_THREADS}, got {arguments.threads}")
        torch.set_num_threads(arguments.threads)
    usual = "dense", "regular", "irregular", "decode"
    tasks = [
        Task(
            row,
            [mode for mode in row.modes if arguments.mode in (None, mode)],
            arguments.contestants or _usual_contestants(row, device),
        )
        for row in targets.choose_rows(arguments, device, usual, arguments.seed)
    ]
    results = _start_results(arguments, device)
    progress = Progress()
    rounds = 0 if arguments.check_only else arguments.rounds
    session = Session(results, device, rounds, arguments.calls, progress.show)
    unstarted = [task for task in tasks if task.row.name not in results.workloads]
    if arguments.jobs > 1 and len(unstarted) > 1:
        turns = measure_in_turns(session, unstarted, arguments.jobs)
        for _ in Progress().over(turns, len(unstarted)):
            _save(arguments, results)
    unfinished = [task for task in tasks if any(session.missing(*task).values())]
    for task in progress.over(unfinished, len(unfinished)):
        try:
            session.run(*task)
        except DeviceLostError as error:
            _restart(arguments, results, error)
        _save(arguments, results)
    order = {task.row.name: place for place, task in enumerate(tasks)}
    results.measurements.sort(key=lambda measurement: order.get(measurement.row, -1))
    _save(arguments, results)
    return results


def _save(arguments: argparse.Namespace, results: Results) -> None:
    if arguments.json:
        results.save(arguments.json)


def _usual_contestants(row: Workload, device: torch.device) -> tuple[str, ...]:
    if row.group in GROUPS:
        return GROUPS[row.group]
    return GROUPS["dense"] if device.type == "cuda" else ("flash", "unfused", "sdpa")


def _start_results(arguments: argparse.Namespace, device: torch.device) -> Results:
    machine: dict[str, Any] = {"device": f"CPU with {torch.get_num_threads()} threads"}
    if device.type == "cuda":
        machine = {"device": torch.cuda.get_device_name(), "cuDNN": torch.backends.cudnn.version()}
    machine |= {"torch": str(torch.__version__), "te_attn": __version__}
    if not (arguments.resume and arguments.json.exists()):
        return Results(machine, shlex.join(["python", "-m", "te_attn", *arguments.argv]))
    results = Results.load(arguments.json)
    if results.machine != machine:
        raise ValueError(f"{arguments.json} was measured on {report.describe_machine(results)}")
    return results


def _restart(arguments: argparse.Namespace, results: Results, error: Exception) -> NoReturn:
    """Only a new process gets the GPU back after a kernel has faulted."""
    path = arguments.json or Path(tempfile.mkdtemp(prefix="te_attn-"), "bench.json")
    results.save(path)
    print(f"\nThe GPU faulted in {error}. Going on in a new process.", file=sys.stderr, flush=True)
    command = [sys.executable, "-m", "te_attn", *arguments.argv, "--json", str(path), "--resume"]
    os.execv(sys.executable, command)
