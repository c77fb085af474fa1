"""Measures rows in several processes, which compile at the same time and are timed in turn.

cuDNN, Flex and FA4 take seconds to compile each kind of call, far longer than it takes to time.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from multiprocessing.connection import Connection

import torch

from te_attn._bench.results import Results
from te_attn._bench.runner import DeviceLostError, Session, Task
from te_attn._torch.selection import choices


def measure_in_turns(session: Session, tasks: Sequence[Task], processes: int) -> Iterator[None]:
    """Adds to the session's results, and yields after each row. A lost worker's are left out."""
    spawn = multiprocessing.get_context("spawn")
    blank = Session(Results({}), session.device, session.rounds, session.calls)
    workers = []
    try:
        for first in range(min(processes, len(tasks))):
            ours, theirs = spawn.Pipe()
            arguments = theirs, blank, tasks[first::processes], torch.get_num_threads()
            process = spawn.Process(target=_work, args=arguments)
            process.start()
            theirs.close()
            workers.append((process, ours))
        for _, pipe in workers:
            with contextlib.suppress(EOFError):
                pipe.recv()
        for _, pipe in workers:
            with contextlib.suppress(EOFError, ConnectionError):
                pipe.send("your turn")
                while results := pipe.recv():
                    session.results.workloads |= results.workloads
                    session.results.measurements += results.measurements
                    yield
    finally:
        # Only now, since a process that ends disturbs the GPU.
        for process, _ in workers:
            process.kill()
        for process, _ in workers:
            process.join()


def _work(pipe: Connection, session: Session, tasks: Sequence[Task], threads: int) -> None:
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    os.environ.setdefault("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", "1")
    torch.set_num_threads(threads if session.device.type == "cpu" else 1)
    with contextlib.suppress(DeviceLostError):  # the parent meets it again, and reports it
        for task in tasks:
            _measure(replace(session, rounds=0), task)
        choices.reset()  # anything tuned so far was timed on a busy device
        pipe.send("ready")
        pipe.recv()
        for task in tasks:
            pipe.send(_measure(session, task))
        pipe.send(None)
        pipe.recv()


def _measure(session: Session, task: Task) -> Results:
    results = Results({})
    replace(session, results=results).run(*task)
    torch.cuda.empty_cache()  # the other workers need the memory
    return results
