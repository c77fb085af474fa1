"""Times each rank's share of a causal ring on one device, against the undivided call.

A copy on the device stands in for each transfer, and is counted in the time.
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from unittest import mock

import torch
from torch import Tensor

import te_attn
from te_attn._parallel.group import Group
from te_attn._timing import synchronize

HEADS, KV_HEADS, HEAD_SIZE = 32, 8, 128  # Llama 3 8B
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


class LoneRank(Group):
    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size

    def pass_on(self, tensors: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
        received = [tensor.clone() for tensor in tensors]
        return lambda: received


def make_inputs(tokens: int) -> list[Tensor]:
    """q, k, v and the output's gradient."""
    normal = partial(torch.randn, device=DEVICE, dtype=torch.bfloat16, requires_grad=True)
    qkv = [normal(1, tokens, heads, HEAD_SIZE) for heads in (HEADS, KV_HEADS, KV_HEADS)]
    return [*qkv, normal(1, tokens, HEADS * HEAD_SIZE).detach()]


def milliseconds(inputs: list[Tensor], rank: int, ranks: int, train: bool) -> float:
    *qkv, dout = inputs
    group = LoneRank(rank, ranks)
    module = te_attn.DotProductAttention(
        HEADS, HEAD_SIZE, KV_HEADS, qkv_format="bshd", cp_group=group
    )
    with mock.patch("te_attn._parallel.attend.read_groups", return_value=[group]):
        synchronize(DEVICE)
        start = time.perf_counter()
        with torch.set_grad_enabled(train):
            out = module(*qkv)
        if train:
            torch.autograd.grad(out, qkv, dout)
        synchronize(DEVICE)
        return 1e3 * (time.perf_counter() - start)


def compare(tokens: int, ranks: int, train: bool, repeats: int) -> str:
    """The two take turns and run equally long, so that they meet the same clock speeds."""
    whole, shard = make_inputs(tokens), make_inputs(tokens // ranks)
    calls = [(whole, 0, 1)] + [(shard, rank, ranks) for rank in range(ranks)]
    rounds = [[milliseconds(*call, train) for call in calls] for _ in range(repeats + 1)]
    undivided, *each = map(statistics.median, zip(*rounds[1:], strict=True))
    return (
        f"undivided {undivided:.1f} ms, a rank {min(each):.1f} to {max(each):.1f} ms; "
        f"the slowest has {undivided / ranks / max(each):.1%} of the undivided throughput"
    )


def peak_mib(tokens: int, ranks: int) -> float:
    """Of a training step, inputs included."""
    torch.cuda.reset_peak_memory_stats()
    milliseconds(make_inputs(tokens // ranks), ranks - 1, ranks, True)
    return torch.cuda.max_memory_allocated() / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=131072)
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--backend", default="auto")
    arguments = parser.parse_args()
    tokens, ranks = arguments.tokens, arguments.ranks
    print(torch.cuda.get_device_name() if DEVICE.type == "cuda" else "CPU", vars(arguments))
    with te_attn.use_backend(arguments.backend):
        for name, train in (("forward", False), ("train", True)):
            print(f"{name}: {compare(tokens, ranks, train, arguments.repeats)}", flush=True)
        if DEVICE.type == "cuda":
            for size in (1, 2, 4, 8, 16):
                print(f"peak memory on each of {size}: {peak_mib(tokens, size):.0f} MiB")


if __name__ == "__main__":
    main()
