"""Builds the cuDNN plans of many rows at once, since each can take a second."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

from te_attn._backends.fused.plans import MOST_PLANS
from te_attn._bench.case import Case
from te_attn._bench.contestants import ours
from te_attn._bench.entry import Call, environment
from te_attn._bench.workload import Workload
from te_attn._selection import NoBackendError

_ROWS_AT_ONCE = MOST_PLANS // 3  # so that none of their plans leaves the cache before it is used


def planned(rows: Sequence[Workload], device: torch.device, threads: int) -> Iterator[Workload]:
    """The rows in order, each with its plans built by the time that it comes."""
    for first in range(0, len(rows), _ROWS_AT_ONCE):
        batch = rows[first : first + _ROWS_AT_ONCE]
        for deterministic in (False, True):
            alike = [row for row in batch if row.deterministic == deterministic]
            with determinism(deterministic), ThreadPoolExecutor(threads) as pool:
                list(pool.map(partial(_run_fused, device=device), alike))
        yield from batch


def determinism(wanted: bool) -> contextlib.AbstractContextManager[None]:
    return environment(NVTE_ALLOW_NONDETERMINISTIC_ALGO=str(int(not wanted)))


def _run_fused(row: Workload, device: torch.device) -> None:
    # A row that fails here fails again when its turn comes, and is reported then.
    with (
        contextlib.suppress(NoBackendError, torch.OutOfMemoryError),
        # Autograd's one thread for each device would build the backward plans in turn.
        torch.autograd.set_multithreading_enabled(False),
    ):
        case = Case(row, device)
        call = Call(case, ours("fused", case), train="train" in row.modes)
        with call.context():
            call.results()
