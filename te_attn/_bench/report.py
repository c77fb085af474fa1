"""Turns results into tables, as aligned text or as Markdown."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence

from te_attn._bench.contestants import CONTESTANTS, OURS, PEERS
from te_attn._bench.results import Measurement, Results
from te_attn._bench.workload import MODES

UNITS = {"us": "µs", "tflops": "TFLOP/s", "mib": "peak MiB", "error": "relative error"}
_BACKENDS = ("flash", "fused", "unfused")


class Group:
    """The measurements of one group of rows."""

    def __init__(self, name: str, measurements: Iterable[Measurement]) -> None:
        self.name = name
        self.cells = {(m.row, m.mode, m.contestant): m for m in measurements if m.group == name}
        rows, modes, contestants = zip(*self.cells, strict=True)
        self.rows: list[str] = list(dict.fromkeys(rows))
        self.modes = [mode for mode in MODES if mode in modes]
        self.contestants = [name for name in CONTESTANTS if name in contestants]
        self.ours = [name for name in self.contestants if name in OURS]
        self.peers = [name for name in self.contestants if name in PEERS]

    def value(self, row: str, mode: str, contestant: str, unit: str) -> float | None:
        cell = self.cells.get((row, mode, contestant))
        if cell is None or cell.status != "ok":
            return None
        if unit == "tflops":
            return cell.microseconds and cell.flops / cell.microseconds / 1e6
        if unit == "mib":
            return cell.peak_bytes and cell.peak_bytes / 2**20
        return cell.error if unit == "error" else cell.microseconds

    def speedup(self, row: str, mode: str, contestant: str, rivals: Sequence[str]) -> float | None:
        """How many times as fast as the fastest of the rivals."""
        times = [time for rival in rivals if (time := self.value(row, mode, rival, "us"))]
        own = self.value(row, mode, contestant, "us")
        return min(times) / own if times and own else None


def groups(results: Results) -> list[Group]:
    names = dict.fromkeys(measurement.group for measurement in results.measurements)
    return [Group(name, results.measurements) for name in names]


def describe_machine(results: Results) -> str:
    machine = dict(results.machine)
    return ", ".join([machine.pop("device"), *(f"{key} {item}" for key, item in machine.items())])


def render(results: Results, unit: str | None = None, markdown: bool = False) -> str:
    blocks = [describe_machine(results)]
    for group in groups(results):
        shown = unit or ("tflops" if group.name == "dense" else "us")
        blocks.append(f"{'### ' * markdown}{group.name}: {UNITS[shown]}, {' / '.join(group.modes)}")
        blocks.append(format_table(list(_figures(group, shown)), markdown))
        if len(ratios := list(_ratios(group))) > 1:
            blocks.append(format_table(ratios, markdown))
        if notes := _notes(group):
            blocks.append("\n".join(f"- {note}" for note in notes))
    return "\n\n".join(blocks)


def format_table(
    lines: Sequence[Sequence[str]],
    markdown: bool = False,
    align: Callable[[str, int], str] = str.rjust,
) -> str:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    padded = [[line[0].ljust(widths[0]), *map(align, line[1:], widths[1:])] for line in lines]
    if not markdown:
        return "\n".join("   ".join(line).rstrip() for line in padded)
    padded.insert(1, ["-" * widths[0], *("-" * max(width - 1, 1) + ":" for width in widths[1:])])
    return "\n".join(f"| {' | '.join(line)} |" for line in padded)


def _figures(group: Group, unit: str) -> Iterator[list[str]]:
    leader = group.ours[0] if group.ours and group.peers and unit in ("us", "tflops") else None
    yield ["row", *group.contestants, *([f"{leader} vs best peer"] if leader else [])]
    for row in group.rows:
        line = [row]
        for name in group.contestants:
            line.append(" / ".join(_cell(group, row, mode, name, unit) for mode in group.modes))
        if leader:
            speedups = (group.speedup(row, mode, leader, group.peers) for mode in group.modes)
            line.append(" / ".join(f"{ratio:.2f}" if ratio else "–" for ratio in speedups))
        yield line
    # A mean over fewer rows than its neighbours' would mislead, so it is left out.
    means = [
        [[group.value(row, mode, name, unit) for row in group.rows] for mode in group.modes]
        for name in group.contestants
    ]
    cells = [" / ".join(_complete_mean(values, unit) for values in by_mode) for by_mode in means]
    if len(group.rows) > 1 and any(cell.strip("– /") for cell in cells):
        yield ["geometric mean", *cells, *[""] * bool(leader)]


def _complete_mean(values: list[float | None], unit: str) -> str:
    known = [value for value in values if value]
    return _number(statistics.geometric_mean(known), unit) if len(known) == len(values) else "–"


def _cell(group: Group, row: str, mode: str, contestant: str, unit: str) -> str:
    cell = group.cells.get((row, mode, contestant))
    if cell and cell.is_fault:
        return cell.status.upper()
    value = group.value(row, mode, contestant, unit)
    return _number(value, unit) if value else "–"


def _number(value: float, unit: str) -> str:
    if unit == "error":
        return f"{value:.1e}"
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def _ratios(group: Group) -> Iterator[list[str]]:
    yield ["times as fast", *(f"{mode}: mean (worst, rows)" for mode in group.modes)]
    rivals = {peer: [peer] for peer in group.peers}
    if len(group.peers) > 1:
        rivals["best peer"] = group.peers
    pairs = list(itertools.product(group.ours, rivals))
    for name, rival in pairs:
        speedups = [
            [
                ratio
                for row in group.rows
                if (ratio := group.speedup(row, mode, name, rivals[rival]))
            ]
            for mode in group.modes
        ]
        if any(speedups):
            yield [f"{name} vs {rival}", *map(_summary, speedups)]
    for name in group.ours:
        scores = [list(_choice_scores(group, mode, name)) for mode in group.modes]
        if any(scores):
            yield [f"{name}'s choice vs fastest backend", *map(_summary, scores)]


def _choice_scores(group: Group, mode: str, selector: str) -> Iterator[float]:
    """A selector's note names its choice, so it is judged by that backend's own time."""
    for row in group.rows:
        cell = group.cells.get((row, mode, selector))
        if cell and cell.note in _BACKENDS:
            score = group.speedup(row, mode, cell.note, _BACKENDS)
            yield from [score] if score else []


def _summary(ratios: list[float]) -> str:
    if not ratios:
        return "–"
    return f"{statistics.geometric_mean(ratios):.3f} ({min(ratios):.2f}, {len(ratios)})"


def _notes(group: Group) -> list[str]:
    """One line for each thing that a contestant has to say, with the rows that it concerns."""
    rows_by_note: dict[str, dict[str, None]] = {}
    for cell in group.cells.values():
        if cell.note:
            status = "" if cell.status == "ok" else f" {cell.status}"
            rows_by_note.setdefault(f"{cell.contestant}{status}: {cell.note}", {})[cell.row] = None
    return [
        f"{note} [{'all rows' if len(rows) == len(group.rows) > 1 else ', '.join(rows)}]"
        for note, rows in rows_by_note.items()
    ]
