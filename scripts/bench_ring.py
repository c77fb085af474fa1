"""Times each rank's share of a causal ring on one device, against the undivided call.

Nothing is transferred: a rank meets its own keys at every step.
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import starmap
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import te_attn
from te_attn._torch.parallel.group import Group
from te_attn._torch.timing import synchronize

HEADS, KV_HEADS, HEAD_SIZE = 32, 8, 128  # Llama 3 8B
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


class LoneRank(Group):
    def __init__(self, rank: int, size: int, receives: bool = False) -> None:
        self.rank, self.size, self.receives = rank, size, receives

    def pass_on(self, tensors: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
        received = [tensor.clone() if self.receives else tensor for tensor in tensors]
        return lambda: received


def make_inputs(tokens: int) -> list[Tensor]:
    """q, k, v and the output's gradient."""
    normal = partial(torch.randn, device=DEVICE, dtype=torch.bfloat16, requires_grad=True)
    qkv = [normal(1, tokens, heads, HEAD_SIZE) for heads in (HEADS, KV_HEADS, KV_HEADS)]
    return [*qkv, normal(1, tokens, HEADS * HEAD_SIZE).detach()]


def step(inputs: list[Tensor], group: LoneRank, train: bool) -> None:
    *qkv, dout = inputs
    module = te_attn.DotProductAttention(
        HEADS, HEAD_SIZE, KV_HEADS, qkv_format="bshd", cp_group=group
    )
    with mock.patch("te_attn._torch.parallel.attend.read_groups", return_value=[group]):
        with torch.set_grad_enabled(train):
            out = module(*qkv)
        if train:
            torch.autograd.grad(out, qkv, dout)


def mark() -> Any:
    """A moment on the device's clock, taken without waiting for it."""
    if DEVICE.type == "cpu":
        return time.perf_counter()
    return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))


def milliseconds(start: Any, end: Any) -> float:
    return 1e3 * (end - start) if DEVICE.type == "cpu" else start.elapsed_time(end)


def compare(tokens: int, ranks: int, train: bool, rounds: int) -> str:
    """A GPU at its power limit changes speed, so the calls take turns, in an order that rotates."""
    whole, shard = make_inputs(tokens), make_inputs(tokens // ranks)
    calls = [(whole, LoneRank(0, 1))] + [(shard, LoneRank(rank, ranks)) for rank in range(ranks)]
    spans: list[list[Any]] = [[] for _ in calls]
    for turn in range(rounds + 1):  # the first warms up
        for index in [0] + [1 + (rank + turn) % ranks for rank in range(ranks)]:
            start = mark()
            step(*calls[index], train)
            spans[index].append((start, mark()))
    synchronize(DEVICE)
    undivided, *each = (statistics.mean(starmap(milliseconds, span[1:])) for span in spans)
    return (
        f"undivided {undivided:.1f} ms, a rank {min(each):.1f} to {max(each):.1f} ms; "
        f"the mean rank has {undivided / sum(each):.1%} of the undivided throughput, "
        f"and the slowest {undivided / ranks / max(each):.1%}"
    )


def peak_mib(tokens: int, ranks: int) -> float:
    """Of a training step, inputs and the buffers of transfers included."""
    torch.cuda.reset_peak_memory_stats()
    step(make_inputs(tokens // ranks), LoneRank(ranks - 1, ranks, receives=True), True)
    return torch.cuda.max_memory_allocated() / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=131072)
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--forward-rounds", type=int, default=8)
    parser.add_argument("--train-rounds", type=int, default=1)
    parser.add_argument("--backend", default="auto")
    arguments = parser.parse_args()
    tokens, ranks = arguments.tokens, arguments.ranks
    print(torch.cuda.get_device_name() if DEVICE.type == "cuda" else "CPU", vars(arguments))
    with te_attn.use_backend(arguments.backend):
        print("forward:", compare(tokens, ranks, False, arguments.forward_rounds), flush=True)
        print("train:", compare(tokens, ranks, True, arguments.train_rounds), flush=True)
        if DEVICE.type == "cuda":
            for size in (1, 4, 8, 16):
                print(f"peak memory on each of {size}: {peak_mib(tokens, size):.0f} MiB")


if __name__ == "__main__":
    main()
