"""Draws results as bars, one panel for each group and mode."""

from __future__ import annotations

from itertools import cycle
from pathlib import Path
from typing import Any

from te_attn._bench.contestants import OURS, PEERS
from te_attn._bench.report import Group, describe_machine, groups
from te_attn._bench.results import Results

_BLUES = ["#08306b", "#3f4fa8", "#1f6fd0", "#6baed6", "#17a2a8", "#b7d4ea"]
_OTHERS = ["#76b900", "#f2b134", "#8c564b", "#d1495b", "#9467bd", "#ee7f2d", "#8c8c8c"]
_COLOR_OF = dict([*zip(OURS, cycle(_BLUES)), *zip(PEERS, cycle(_OTHERS))])


def save_plot(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    shown = groups(results)
    heights = [1.0 + len(group.rows) * (0.1 + 0.075 * len(group.contestants)) for group in shown]
    figure = Figure(figsize=(11, 0.5 + sum(heights)), layout="constrained")
    grid = figure.subplots(len(shown), 2, squeeze=False, height_ratios=heights, sharey="row")
    for group, panels in zip(shown, grid, strict=True):
        for mode, panel in zip(group.modes, panels, strict=False):
            _draw(panel, group, mode)
        panels[0].invert_yaxis()
        last = panels[len(group.modes) - 1]
        last.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
        panels[1].set_visible(last is panels[1])
    figure.suptitle(describe_machine(results), fontsize="medium")
    figure.savefig(path, dpi=110)


def _draw(panel: Any, group: Group, mode: str) -> None:
    absolute = group.name == "dense"
    baseline = group.peers or group.contestants
    thickness = 0.8 / len(group.contestants)
    for index, name in enumerate(group.contestants):
        values = [
            group.value(row, mode, name, "tflops")
            if absolute
            else group.speedup(row, mode, name, baseline)
            for row in group.rows
        ]
        places = [row - 0.4 + (index + 0.5) * thickness for row in range(len(group.rows))]
        lengths = [value or 0 for value in values]
        panel.barh(places, lengths, thickness, label=name, color=_COLOR_OF[name])
    if not absolute:
        panel.axvline(1, color="black", linewidth=0.8)
    fastest = "best peer" if group.peers else "fastest"
    panel.set_xlabel("TFLOP/s" if absolute else f"speed relative to the {fastest}")
    panel.set_yticks(range(len(group.rows)), group.rows)
    panel.set_title(f"{group.name}, {mode}")
    panel.spines[["top", "right"]].set_visible(False)
