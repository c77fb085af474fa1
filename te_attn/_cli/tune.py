"""Time the backends on this machine, and keep the results for the selector."""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from te_attn import _extension
from te_attn._bench.case import Case
from te_attn._bench.contestants import ours
from te_attn._bench.entry import Call, environment
from te_attn._bench.report import format_table
from te_attn._bench.results import Results
from te_attn._bench.workload import MODES, Workload
from te_attn._cli import shape
from te_attn._cli.progress import Progress
from te_attn._selection import choose, current_settings, ranking, tuning
from te_attn._selection.traits import Traits

_RANKED_GROUPS = ("dense", "short", "regular", "irregular")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("rows", nargs="*", help=f"of the benchmark; default: {' '.join(_RANKED_GROUPS)}")
    add("--device", choices=("cuda", "cpu"), help="default: the GPU, if there is one")
    add("--clear", action="store_true", help="delete this device's timings and stop")
    add(
        "--ranking",
        type=Path,
        metavar="FILE",
        help="for maintainers: rewrite the shipped Hopper ranking from `bench --json` results",
    )
    shape.add_arguments(parser, "a shape of your own, in place of rows")


def run(arguments: argparse.Namespace) -> int:
    if arguments.ranking:
        ranking.HOPPER_RANKING.write_text(ranking_from(Results.load(arguments.ranking)))
        print(f"Wrote {ranking.HOPPER_RANKING}")
        return 0
    device = shape.choose_device(arguments)
    description = _extension.describe(device)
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
    for row in progress.over(shape.choose_rows(arguments, device, _RANKED_GROUPS)):
        progress.show(row.name)
        if not row.deterministic:
            lines += _tune(row, device)
    print(format_table(lines, align=str.ljust))
    print(f"\nTimings are kept in {tuning.cache_folder(description)}")
    return 0


def _tune(row: Workload, device: torch.device) -> Iterator[list[str]]:
    case = Case(row, device)
    for mode in row.modes:
        call = Call(case, ours(None, case), train=mode == "train")
        with environment(TE_ATTN_AUTOTUNE="1"), call.context():
            call.entry.attend(*call.qkv)
        selection = choose(row.problem(call.train), case.q.device, current_settings())
        yield [row.name, mode, selection.backend, selection.reason]


def ranking_from(results: Results) -> str:
    """The text of the shipped ranking, with a line for each problem."""
    card = results.machine["device"]
    if not any(chip in card for chip in ("H100", "H200", "H800")):
        raise ValueError(f"the shipped ranking is for Hopper, but these results are from {card}")
    problems = list(_ranked_problems(results))
    if {problem["mode"] for problem in problems} != set(MODES):
        raise ValueError("the results must time both flash and fused, forward and train")
    about = {"device": card.removeprefix("NVIDIA "), "command": results.command}
    lines = [f'  "{key}": {json.dumps(value)},' for key, value in (results.machine | about).items()]
    entries = ",\n".join(f"    {json.dumps(problem)}" for problem in problems)
    return "\n".join(["{", *lines, '  "problems": [', entries, "  ]", "}", ""])


def _ranked_problems(results: Results) -> Iterator[dict[str, Any]]:
    times: dict[tuple[str, str], dict[str, float]] = {}
    for item in results.measurements:
        if item.group in _RANKED_GROUPS and item.microseconds:
            times.setdefault((item.row, item.mode), {})[item.contestant] = item.microseconds
    for (row, mode), by_name in times.items():
        problem = Workload(**results.workloads[row]).problem(train=mode == "train")
        if "flash" in by_name and "fused" in by_name:
            pair = {name: round(by_name[name], 1) for name in ("flash", "fused")}
            yield {"row": row, "mode": mode, "us": pair, **Traits.of(problem)._asdict()}
