"""Times whole models on te_attn against the same models on torch's SDPA.

The weights are random, so nothing is downloaded. The times include the host's.
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from te_attn._torch.timing import synchronize
from te_attn.integrations import sdpa

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DTYPE = torch.bfloat16 if DEVICE.type == "cuda" else torch.float32


class Steps(NamedTuple):
    """The same work, done each way. Each returns a tensor, and the two are compared."""

    sdpa: Callable[[], Tensor]
    te_attn: Callable[[], Tensor]


class DiTBlock(nn.Module):
    """Attention beside an MLP, as in Flux's single-stream blocks, without the rotary embedding."""

    def __init__(self, heads: int, head_size: int) -> None:
        super().__init__()
        width = heads * head_size
        self.heads = heads
        self.qkv = nn.ModuleList(nn.Linear(width, width) for _ in "qkv")
        self.modulation = nn.Sequential(nn.SiLU(), nn.Linear(width, 3 * width))
        self.norm = nn.LayerNorm(width, elementwise_affine=False)
        self.q_norm, self.k_norm = nn.RMSNorm(head_size), nn.RMSNorm(head_size)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU("tanh"))
        self.projection = nn.Linear(5 * width, width)

    def forward(self, hidden: Tensor, condition: Tensor) -> Tensor:
        shift, scale, gate = self.modulation(condition).chunk(3, -1)
        normed = self.norm(hidden) * (1 + scale) + shift
        q, k, v = (linear(normed).unflatten(-1, (self.heads, -1)) for linear in self.qkv)
        heads_first = (x.transpose(1, 2) for x in (self.q_norm(q), self.k_norm(k), v))
        context = functional.scaled_dot_product_attention(*heads_first).transpose(1, 2).flatten(2)
        return hidden + gate * self.projection(torch.cat([context, self.mlp(normed)], -1))


def flux_block(tiny: bool, train: bool) -> Steps:
    """A 1024 × 1024 image and 512 tokens of text."""
    tokens, heads, head_size = (48, 2, 16) if tiny else (4608, 24, 128)
    with DEVICE:
        block = DiTBlock(heads, head_size).to(DTYPE)
        hidden, condition = (torch.randn(1, n, heads * head_size, dtype=DTYPE) for n in (tokens, 1))

    @torch.set_grad_enabled(train)
    def step() -> Tensor:
        out = block(hidden, condition)
        return torch.autograd.grad(out, list(block.parameters()), hidden)[0] if train else out

    def patched_step() -> Tensor:
        with sdpa.patch():
            return step()

    return Steps(step, patched_step)


# Each builder takes whether to be tiny, and imports the libraries that it needs.
MODELS: dict[str, Callable[[bool], Steps]] = {
    "flux-block": partial(flux_block, train=False),
    "flux-block-train": partial(flux_block, train=True),
}


def milliseconds(step: Callable[[], Tensor]) -> float:
    synchronize(DEVICE)
    start = time.perf_counter()
    step()
    synchronize(DEVICE)
    return 1e3 * (time.perf_counter() - start)


def compare(steps: Steps, seconds: float) -> str:
    """A GPU at its power limit changes speed, so the two take turns to go first."""
    expected, actual = (step().double() for step in steps)  # this also warms up
    difference = (actual - expected).norm() / expected.norm()
    times: tuple[list[float], ...] = [], []
    deadline = time.perf_counter() + seconds
    while not times[0] or time.perf_counter() < deadline:
        for index in (0, 1, 1, 0):
            times[index].append(milliseconds(steps[index]))
    theirs, ours = map(statistics.median, times)
    return f"{theirs:.2f} | {ours:.2f} | {theirs / ours:.3f} | {difference:.1e} | {len(times[0])}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--seconds", type=float, default=1.0, help="spent timing each model")
    parser.add_argument("--tiny", action="store_true", help="only to see that the models run")
    arguments = parser.parse_args()
    print(torch.cuda.get_device_name() if DEVICE.type == "cuda" else "CPU", torch.__version__)
    print("| Model | SDPA, ms | te_attn, ms | Speed-up | Relative difference | Steps timed |")
    print("|---|---|---|---|---|---|")
    for name in arguments.models:
        torch.manual_seed(0)
        row = compare(MODELS[name](arguments.tiny), arguments.seconds)
        print(f"| {name} | {row} |", flush=True)


if __name__ == "__main__":
    main()
