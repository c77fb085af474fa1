"""Trains a small model on sequences split among the ranks, beside a copy that sees them whole.

    torchrun --standalone --nproc-per-node 2 docs/examples/context_parallel.py

It uses NCCL with a GPU for each rank, gloo with fewer, and gloo on the CPU with none.
"""

import argparse
import copy
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import te_attn
from te_attn import context_parallel

WIDTH, HEADS = 256, 4


class Model(nn.Module):
    def __init__(self, length: int) -> None:
        super().__init__()
        self.bytes, self.positions = nn.Embedding(256, WIDTH), nn.Embedding(length, WIDTH)
        self.qkv, self.predict = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, 256)
        self.attention = te_attn.DotProductAttention(HEADS, WIDTH // HEADS, qkv_format="bshd")

    def forward(
        self, tokens: torch.Tensor, positions: torch.Tensor, labels: torch.Tensor
    ) -> torch.Tensor:
        hidden = self.bytes(tokens) + self.positions(positions)
        hidden = hidden + self.attention(qkv_layer=self.qkv(hidden).unflatten(-1, (3, HEADS, -1)))
        return nn.functional.cross_entropy(self.predict(hidden).flatten(0, 1), labels.flatten())


def train_step(model: nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
    with torch.autocast("cuda", torch.bfloat16, enabled=batch[0].is_cuda):
        loss = model(*batch)
    loss.backward()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter -= 0.2 * parameter.grad
    model.zero_grad()
    return loss.detach()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--comm-type", default="p2p", choices=["p2p", "all_gather", "a2a"])
    parser.add_argument("--length", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=10)
    arguments = parser.parse_args()

    gpus, device = torch.cuda.device_count(), torch.device("cpu")
    if gpus:
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus)
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if gpus >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo")
    group = dist.group.WORLD

    torch.manual_seed(0)  # every rank draws the same batches
    whole = Model(arguments.length).to(device)
    split = copy.deepcopy(whole)
    split.attention.set_context_parallel_group(group, None, None, arguments.comm_type)
    # Each rank's loss is the mean over its tokens, so DDP's average is the gradient of the whole.
    model = nn.parallel.DistributedDataParallel(split)

    text = torch.tensor(list(Path(argparse.__file__).read_bytes()), device=device)
    positions = torch.arange(arguments.length, device=device).expand(2, -1)
    for step in range(arguments.steps):
        places = torch.randint(len(text) - arguments.length, (2, 1)).to(device) + positions
        batch = [text[places], positions, text[places + 1]]
        loss = train_step(model, [context_parallel.shard(part, group, dim=1) for part in batch])
        dist.all_reduce(loss)
        # On every rank: torch can abort a process that exits straight after a gloo collective.
        undivided = train_step(whole, batch)
        if dist.get_rank() == 0:
            print(
                f"step {step}: loss {loss / dist.get_world_size():.4f}, undivided {undivided:.4f}"
            )
    if dist.get_rank() == 0:
        print(split.attention.last_selection)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
