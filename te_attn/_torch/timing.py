"""Times calls on the device or on the host, in microseconds."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable

import torch

from te_attn._torch.internals import keep_gpu_busy

_SLEEP_CYCLES_PER_SECOND = 2e9  # at least any GPU's clock
_LONGEST_HEAD_START = 0.02


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def host_time(call: Callable[[], object], device: torch.device, calls: int) -> float:
    """The median time until a call returns. On the CPU, that is the whole of its work."""
    times = []
    for _ in range(calls):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    synchronize(device)
    return 1e6 * statistics.median(times)


def device_time(call: Callable[[], object], device: torch.device, calls: int) -> float:
    """The median time that the device spends on a call, starting with an empty L2 cache."""
    if device.type != "cuda":
        return host_time(call, device, calls)
    cache_size = torch.cuda.get_device_properties(device).L2_cache_size
    cache = torch.empty(2 * cache_size // 4, dtype=torch.float32, device=device)
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(calls)]

    cache.sum()  # its kernel is loaded at first use

    # The GPU waits while the host queues every call, so that host time stays out of the figure.
    start = time.perf_counter()
    call()
    head_start = min(1.5 * calls * (time.perf_counter() - start + 1e-4), _LONGEST_HEAD_START)
    keep_gpu_busy(int(head_start * _SLEEP_CYCLES_PER_SECOND))
    for begin, end in events:
        cache.sum()  # writing it would leave dirty lines for the call to write back
        begin.record()
        call()
        end.record()
    events[-1][1].synchronize()
    return 1e3 * statistics.median(begin.elapsed_time(end) for begin, end in events)
