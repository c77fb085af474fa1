"""The problems behind the shipped Hopper ranking, and how they are timed."""

from __future__ import annotations

import contextlib
import itertools
import random
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from te_attn._bench.case import Case
from te_attn._bench.contestants import ours
from te_attn._bench.entry import Call
from te_attn._bench.planning import determinism
from te_attn._bench.workload import Workload
from te_attn._selection import NoBackendError
from te_attn._timing import device_time

_HEADS = 16
_ROUNDS, _CALLS = 2, 3
# Batch and length.
_PLAIN_SIZES = ((16, 128), (256, 128), (4, 512), (64, 512), (1, 2048), (8, 2048), (1, 8192))
_FEATURE_SIZES = ((8, 256), (128, 256), (8, 1024), (1, 4096))


def ranking_rows() -> list[Workload]:
    """Rows of one kind lie apart, so that the first builds the kernel that the others reuse."""
    plain = itertools.product(_PLAIN_SIZES, (32, 64, 96, 128, 192, 256), ("no_mask", "causal"))
    rows = [_row(*size, head, mask_type=mask) for size, head, mask in plain]
    for batch, seq in _FEATURE_SIZES:
        rows.append(_row(batch, seq, 192, head_v=128))
        for head, changes in itertools.product((64, 128, 256), _features(batch, seq)):
            rows.append(_row(batch, seq, head, **changes))
    return rows


def _row(batch: int, seq: int, head: int, **changes: Any) -> Workload:
    sizes = {"seq_q": seq, "seq_kv": seq, "heads": _HEADS, "kv_heads": _HEADS, "head_qk": head}
    row = Workload(name="ranking", group="ranking", batch=batch, head_v=head, **sizes)  # type: ignore[arg-type]
    return replace(row, **changes)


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
    yield {"mask_type": "no_mask", "bias_type": "post_scale_bias"}
    yield {"bias_type": "alibi"}
    yield {"softcap": 50.0}
    yield {"sink": True}
    yield {"dropout": 0.1}
    yield {"deterministic": True}


def time_row(row: Workload, device: torch.device) -> list[float | None]:
    """Flash and fused, forward and then training, in microseconds. None where one refuses."""
    case = Case(row, device)
    calls = [
        Call(case, ours(backend, case), train)
        for train in (False, True)
        for backend in ("flash", "fused")
    ]
    times: dict[Call, list[float]] = {}
    with determinism(row.deterministic):
        for call in calls:
            with contextlib.suppress(NoBackendError), call.context():
                call.results()
                times[call] = []
        for turn in range(_ROUNDS):
            for call in list(times)[:: -1 if turn % 2 else 1]:
                with call.context():
                    times[call].append(device_time(call, device, _CALLS))
    return [round(min(times[call]), 1) if call in times else None for call in calls]
