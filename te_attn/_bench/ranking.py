"""The problems behind the shipped Hopper ranking, and how they are timed."""

from __future__ import annotations

import contextlib
import itertools
import multiprocessing
import random
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from threading import BrokenBarrierError
from typing import Any

import torch

from te_attn._bench.case import Case
from te_attn._bench.contestants import ours
from te_attn._bench.entry import Call, environment
from te_attn._bench.workload import Workload
from te_attn._core.device import Device
from te_attn._core.selection.selector import NoBackendError
from te_attn._core.selection.traits import Traits
from te_attn._torch import devices
from te_attn._torch.timing import device_time, synchronize

_HEADS = 16
_ROUNDS, _CALLS = 2, 3
# Batch and length.
_PLAIN_SIZES = (
    *((16, 128), (8, 256), (4, 512), (1, 1024), (1, 2048)),  # brief, where the lead changes hands
    *((64, 128), (32, 256), (16, 512)),
    *((256, 128), (128, 256), (64, 512), (8, 2048), (1, 8192)),
)
_FEATURE_SIZES = ((8, 256), (128, 256), (8, 1024), (1, 4096))

# Flash and fused, forward and then training, in microseconds. None where one refuses.
Times = list[float | None]


def ranking_rows() -> list[Workload]:
    plain = itertools.product((32, 64, 96, 128, 192, 256), ("no_mask", "causal"), _PLAIN_SIZES)
    rows = [_row(*size, head, mask_type=mask) for head, mask, size in plain]
    for batch, seq in _FEATURE_SIZES:
        rows.append(_row(batch, seq, 192, head_v=128))
        for head, changes in itertools.product((64, 128, 256), _features(batch, seq)):
            rows.append(_row(batch, seq, head, **changes))
    return sorted(rows, key=_kind)


def _kind(row: Workload) -> tuple[list[str], bool, int]:
    """Rows of one kind differ only in their sizes."""
    return Traits.of(row.problem(train=True)).extras, row.causal, row.head_qk


def _row(batch: int, seq: int, head: int, **changes: Any) -> Workload:
    sizes = {"batch": batch, "seq_q": seq, "seq_kv": seq, "head_qk": head, "head_v": head}
    fields: dict[str, Any] = {"heads": _HEADS, "kv_heads": _HEADS, **sizes, **changes}
    return Workload(name="ranking", group="ranking", **fields)


def _features(batch: int, seq: int) -> Iterator[dict[str, Any]]:
    lengths = (seq, *random.Random(0).choices(range(seq // 4, seq), k=batch - 1))
    yield {"window": seq // 4}
    yield {"kv_heads": _HEADS // 4}
    yield {"format": "thd", "mask_type": "padding_causal", "lengths": lengths}
    yield {"mask_type": "padding", "lengths": lengths}
    yield {"format": "sbhd", "mask_type": "padding", "lengths": lengths}
    yield {"seq_q": seq - 56, "seq_kv": seq - 56}
    yield {"seq_kv": 4 * seq, "mask_type": "causal_bottom_right"}
    yield {"mask_type": "arbitrary"}
    for by_key, is_float32 in itertools.product((False, True), repeat=2):
        kind = {"key_bias": by_key, "float32_bias": is_float32}
        yield {"mask_type": "no_mask", "bias_type": "post_scale_bias", **kind}
    yield {"bias_type": "alibi"}
    yield {"softcap": 50.0}
    yield {"sink": True}
    yield {"deterministic": True}


def time_rows(rows: Sequence[Workload], processes: int) -> tuple[Device, list[Times]]:
    """The GPU, and each row's times. Call it before this process has used CUDA.

    cuDNN takes a second to compile each kind of problem, one at a time in a process. So each
    process first builds the plans of a few kinds, and then they take turns on the idle GPU.
    """
    size = -(-len(rows) // processes)
    shares = [rows[first : first + size] for first in range(0, len(rows), size)]
    fork = multiprocessing.get_context("fork")
    signals = fork.Barrier(len(shares)), fork.Lock()
    with ProcessPoolExecutor(len(shares), fork, _keep_signals, signals) as pool:
        jobs = [pool.submit(_time_share, share) for share in shares]
    errors = [error for job in jobs if (error := job.exception())]
    if errors:
        raise min(errors, key=lambda error: isinstance(error, BrokenBarrierError))
    return jobs[0].result()[0], [times for job in jobs for times in job.result()[1]]


_signals: list[Any] = []  # a worker can only inherit these


def _keep_signals(*signals: Any) -> None:
    _signals[:] = signals


def _time_share(rows: Sequence[Workload]) -> tuple[Device, list[Times]]:
    all_ready, turn = _signals
    try:
        torch.set_num_threads(1)
        device = _hopper()
        for row in rows:
            _time_row(row, device, rounds=0)
            torch.cuda.empty_cache()
    except BaseException:
        all_ready.abort()
        raise
    if all_ready.wait() == 0:
        print("The plans are built. Timing.", flush=True)
    with turn:
        times = [_time_row(row, device, _ROUNDS) for row in rows]
        torch.cuda.empty_cache()
    return devices.describe(device), times


def _hopper() -> torch.device:
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    found = devices.describe(device)
    if not {"flash_sm90", "fused"} <= found.built:
        raise ValueError(f"the ranking needs a full build on a Hopper GPU, and this is {found}")
    return device


def _time_row(row: Workload, device: torch.device, rounds: int) -> Times:
    case = Case(row, device)
    calls = [
        Call(case, ours(backend, case), train)
        for train in (False, True)
        for backend in ("flash", "fused")
    ]
    times: dict[Call, list[float]] = {}
    with environment(NVTE_ALLOW_NONDETERMINISTIC_ALGO=str(int(not row.deterministic))):
        for call in calls:
            with contextlib.suppress(NoBackendError), call.context():
                call.results()
                times[call] = []
        for turn in range(rounds):
            for call in list(times)[:: -1 if turn % 2 else 1]:
                with call.context():
                    times[call].append(device_time(call, device, _CALLS))
    synchronize(device)
    return [round(min(times[call]), 1) if times.get(call) else None for call in calls]
