"""Estimates flash's speed against fused's on Hopper, from the shipped timings.

Plain problems are timed over a grid of sizes, and each feature on its own at a few sizes. The
estimate is the plain ratio at the problem's size, times one factor for each of its features.
"""

from __future__ import annotations

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from te_attn._core.selection.traits import Traits

HOPPER_TIMINGS = Path(__file__).with_name("hopper_ranking.json")  # by `tune --ranking`
_COLUMNS = (*Traits._fields, "flash forward", "fused forward", "flash train", "fused train")


class _Point(NamedTuple):
    traits: Traits
    lead: float  # log(fused's time / flash's), or a feature's share of that


class Model:
    """Of one mode: forward, or forward and backward."""

    def __init__(self, card: str, points: Sequence[_Point]) -> None:
        self.card = card
        self._plain: dict[tuple[int, bool], list[_Point]] = defaultdict(list)
        self._effects: dict[str, list[_Point]] = defaultdict(list)
        for point in points:
            if not point.traits.extras:
                self._plain[point.traits.head, "causal" in point.traits.features].append(point)
        self._heads = sorted({head for head, _ in self._plain})
        for traits, lead in points:
            for feature in traits.extras:
                self._effects[feature].append(_Point(traits, lead - self._plain_lead(traits)))

    def speedup(self, traits: Traits) -> float:
        """How many times as fast as fused flash is expected to be."""
        traits = traits._replace(head=self._measured_head(traits.head))
        known = [self._effects[name] for name in traits.extras if name in self._effects]
        effects = sum(_interpolate(points, traits) for points in known)
        return math.exp(self._plain_lead(traits) + effects)

    def _measured_head(self, head: int) -> int:
        """Kernels round a head size up."""
        return next((size for size in self._heads if size >= head), self._heads[-1])

    def _plain_lead(self, traits: Traits) -> float:
        points = self._plain[self._measured_head(traits.head), "causal" in traits.features]
        return _interpolate(points, traits)


def _interpolate(points: Sequence[_Point], traits: Traits) -> float:
    """A mean in which near points count far more. A doubling of the keys is a distance of 1."""

    def place(traits: Traits) -> tuple[float, ...]:
        head, keys, rows = (math.log2(max(size, 1)) for size in traits[:3])
        return 3 * head, keys, 0.7 * rows

    here = place(traits)
    weights = [(math.dist(here, place(point.traits)) + 0.1) ** -4 for point in points]
    return sum(w * point.lead for w, point in zip(weights, points, strict=True)) / sum(weights)


@cache
def load(path: Path, train: bool) -> Model | None:
    if not path.exists():
        return None
    shipped = json.loads(path.read_text())
    points = []
    for head, keys, rows, features, *times in shipped["microseconds"]:
        flash, fused = times[2:] if train else times[:2]
        if flash and fused:
            traits = Traits(head, keys, rows, tuple(features.split()))
            points.append(_Point(traits, math.log(fused / flash)))
    return Model(shipped["device"], points)


def as_text(about: Mapping[str, Any], rows: Iterable[tuple[Traits, Sequence[float | None]]]) -> str:
    """The file that `load` reads, with a line for each problem and its four times."""
    fields = {**about, "columns": _COLUMNS}
    heading = "".join(f'  "{key}": {json.dumps(value)},\n' for key, value in fields.items())
    table = ",\n".join(
        "    " + json.dumps([*traits[:3], " ".join(traits.features), *times])
        for traits, times in rows
    )
    return f'{{\n{heading}  "microseconds": [\n{table}\n  ]\n}}\n'
