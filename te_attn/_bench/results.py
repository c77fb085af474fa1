"""What a run measured, and its JSON form."""

from __future__ import annotations

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

_FORMAT = 1
_LARGEST_FIGURE = 1e30


@dataclass(kw_only=True)
class Measurement:
    row: str
    group: str
    mode: str
    contestant: str
    # Or "refused", "skipped" for want of data, "wrong", "failed", or "crashed" if it took the GPU.
    status: str = "ok"
    note: str = ""
    flops: float = 0.0
    error: float | None = None  # relative to the reference's norm
    peak_bytes: int | None = None  # allocated during a call, its results included
    microseconds: float | None = None  # the median of the rounds
    rounds: list[float] = field(default_factory=list)

    def __post_init__(self) -> None:
        """A file can hold anything."""
        names = self.row, self.group, self.mode, self.contestant, self.status, self.note
        figures = self.flops, self.error, self.peak_bytes, self.microseconds
        if not all(isinstance(name, str) for name in names):
            raise ValueError("a name is not a string")
        if not all(figure is None or 0 <= figure < _LARGEST_FIGURE for figure in figures):
            raise ValueError("a figure is out of range")

    @property
    def is_fault(self) -> bool:
        return self.status not in ("ok", "refused", "skipped")


@dataclass
class Results:
    machine: dict[str, Any]
    command: str = ""
    workloads: dict[str, dict[str, Any]] = field(default_factory=dict)
    measurements: list[Measurement] = field(default_factory=list)

    def save(self, path: Path) -> None:
        """A run that is killed leaves the rows that it finished."""
        draft = path.with_name(f".{path.name}.{os.getpid()}")
        draft.write_text(json.dumps({"format": _FORMAT, **asdict(self)}) + "\n")
        draft.replace(path)

    @classmethod
    def load(cls, path: Path) -> Results:
        try:
            data = json.loads(path.read_text())
            if data.pop("format") != _FORMAT:
                raise ValueError("it has another format")
            measurements = [Measurement(**item) for item in data.pop("measurements")]
            if not isinstance(data["machine"]["device"], str):
                raise ValueError("it names no device")
            return cls(**data, measurements=measurements)
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise ValueError(f"{path} does not hold results of this benchmark: {error}") from None
