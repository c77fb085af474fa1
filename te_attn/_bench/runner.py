"""Runs the contestants of a row: checks each, then times them in turn."""

from __future__ import annotations

import contextlib
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, NamedTuple

import torch

from te_attn._bench.activations import NoActivationsError
from te_attn._bench.case import Case
from te_attn._bench.check import Reference, WrongResultError
from te_attn._bench.contestants import CONTESTANTS
from te_attn._bench.entry import Call, UnsupportedError
from te_attn._bench.model import Model
from te_attn._bench.results import Measurement, Results
from te_attn._bench.workload import Workload
from te_attn._core.selection.selector import NoBackendError
from te_attn._torch.timing import device_time, host_time, synchronize

_PAUSE = 0.02  # seconds; or the contestant before sets the GPU's clock speed
_HOST_CALLS = 100  # times as many, since they are short and noisy
_CRASHES_ALLOWED = 2


class DeviceLostError(Exception):
    """A kernel faulted, so that this process can no longer use the GPU."""


class Task(NamedTuple):
    row: Workload
    modes: Sequence[str]
    contestants: Sequence[str]


class _Runner(NamedTuple):
    measurement: Measurement
    call: Call
    timed: Callable[[], object]


@dataclass
class Session:
    results: Results
    device: torch.device
    rounds: int = 3
    calls: int = 5
    announce: Callable[[str], object] = str

    def missing(
        self, row: Workload, modes: Sequence[str], contestants: Sequence[str]
    ) -> dict[str, list[str]]:
        """For each mode, the contestants that the results do not hold yet."""
        done = {(m.mode, m.contestant) for m in self.results.measurements if m.row == row.name}
        return {mode: [name for name in contestants if (mode, name) not in done] for mode in modes}

    def run(self, row: Workload, modes: Sequence[str], contestants: Sequence[str]) -> None:
        todo = self.missing(row, modes, contestants)
        if not any(todo.values()):
            return
        self.announce(row.name)
        self.results.workloads[row.name] = asdict(row)
        try:
            case = Case(row, self.device)
        except NoActivationsError as error:
            for mode, names in todo.items():
                for name in names:
                    skipped = Measurement(row=row.name, group=row.group, mode=mode, contestant=name)
                    _record(skipped, "skipped", str(error))
                    self.results.measurements.append(skipped)
            return
        reference = Reference(case, with_gradients="train" in modes)
        model = Model(case) if row.layers else None
        with _determinism(row.deterministic):
            for mode, names in todo.items():
                self._run_mode(reference, model, mode, names)

    def _run_mode(
        self, reference: Reference, model: Model | None, mode: str, names: list[str]
    ) -> None:
        case, row = reference.case, reference.case.workload
        flops = 0.0 if model or row.host_time else case.flops(mode)
        measurements = [
            Measurement(row=row.name, group=row.group, mode=mode, contestant=name, flops=flops)
            for name in names
        ]
        runners = []
        for measurement in measurements:
            self.announce(f"{row.name} {mode} {measurement.contestant}")
            with self._guard(measurement):
                call = self._check(reference, measurement)
                timed = partial(model.step, call.entry) if model else call
                runners.append(_Runner(measurement, call, timed))
        for turn in range(self.rounds):
            for runner in runners[:: -1 if turn % 2 else 1]:
                if runner.measurement.status == "ok":
                    with self._guard(runner.measurement):
                        self._time(row, runner)
        self.results.measurements += measurements

    def _check(self, reference: Reference, measurement: Measurement) -> Call:
        name, case = measurement.contestant, reference.case
        crashes = [m for m in self.results.measurements if m.status == "crashed"]
        if sum(crash.contestant == name for crash in crashes) >= _CRASHES_ALLOWED:
            raise RuntimeError("not run, after crashing on earlier rows")
        call = Call(case, CONTESTANTS[name](case), train=measurement.mode == "train")
        with call.context(), self._peak_memory(measurement):
            results = call.results()
        measurement.note = call.entry.note()
        try:
            measurement.error = reference.verify(results, call.entry.tolerance)
        finally:
            # The next contestant gets this memory, and must not find right answers in it.
            for tensor in results.values():
                tensor.detach().fill_(math.nan)
        return call

    def _time(self, row: Workload, runner: _Runner) -> None:
        measurement = runner.measurement
        time.sleep(_PAUSE)
        with runner.call.context():
            if row.host_time:
                elapsed = host_time(runner.timed, self.device, _HOST_CALLS * self.calls)
            else:
                elapsed = device_time(runner.timed, self.device, self.calls)
        measurement.rounds.append(elapsed)
        measurement.microseconds = statistics.median(measurement.rounds)

    @contextlib.contextmanager
    def _peak_memory(self, measurement: Measurement) -> Iterator[None]:
        if self.device.type != "cuda":
            yield
            return
        torch.cuda.reset_peak_memory_stats(self.device)
        before = torch.cuda.memory_allocated(self.device)
        yield
        measurement.peak_bytes = torch.cuda.max_memory_allocated(self.device) - before

    @contextlib.contextmanager
    def _guard(self, measurement: Measurement) -> Iterator[None]:
        """Records whatever goes wrong with one contestant, so that the others go on."""
        try:
            yield
        except (UnsupportedError, NoBackendError) as error:
            _record(measurement, "refused", str(error))
        except WrongResultError as error:
            _record(measurement, "wrong", str(error))
        except Exception as error:
            _record(measurement, "failed", f"{type(error).__name__}: {error}")
        try:
            synchronize(self.device)
        except RuntimeError as error:
            _record(measurement, "crashed", str(error))
            self.results.measurements.append(measurement)
            raise DeviceLostError(f"{measurement.contestant} on {measurement.row}") from error


def _record(measurement: Measurement, status: str, note: str) -> None:
    measurement.status, measurement.microseconds = status, None
    measurement.note = " ".join(note.split())[:300]


@contextlib.contextmanager
def _determinism(wanted: bool) -> Iterator[None]:
    if not wanted:
        yield
        return
    settings: Any = torch.utils.deterministic
    before = torch.are_deterministic_algorithms_enabled(), settings.fill_uninitialized_memory
    torch.use_deterministic_algorithms(True)
    settings.fill_uninitialized_memory = False  # it would add a kernel to every allocation
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before[0])
        settings.fill_uninitialized_memory = before[1]
