"""Trains a small byte-level GPT on Python's own library source, once on each backend.

Every run starts from the same weights and sees the same batches, so the losses should agree.
"""

import argparse
import sysconfig
import time
from pathlib import Path

import torch
from torch import nn

import te_attn

HEAD_SIZE = 64


class Block(nn.Module):
    def __init__(self, heads):
        super().__init__()
        width = heads * HEAD_SIZE
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.attention = te_attn.DotProductAttention(heads, HEAD_SIZE, qkv_format="bshd")
        self.projection = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, hidden):
        qkv = self.qkv(hidden).unflatten(-1, (3, -1, HEAD_SIZE))
        hidden = hidden + self.projection(self.attention(qkv_layer=qkv))
        return hidden + self.mlp(hidden)


class GPT(nn.Module):
    def __init__(self, layers, heads, context):
        super().__init__()
        width = heads * HEAD_SIZE
        self.embedding = nn.Embedding(256, width)
        self.positions = nn.Parameter(torch.zeros(context, width))
        self.blocks = nn.Sequential(*(Block(heads) for _ in range(layers)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))

    def forward(self, text):
        """The loss in predicting each byte of `text` from those before it."""
        with torch.autocast(text.device.type, torch.bfloat16, enabled=text.is_cuda):
            logits = self.head(self.blocks(self.embedding(text[:, :-1]) + self.positions))
        return nn.functional.cross_entropy(logits.float().flatten(0, 1), text[:, 1:].flatten())


def read_batches(options):
    """[steps, batch, context + 1] bytes, from random places in the standard library."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = torch.frombuffer(bytearray().join(map(Path.read_bytes, files)), dtype=torch.uint8)
    windows = text.unfold(0, options.context + 1, 1)
    starts = torch.randint(len(windows), (options.steps, options.batch))
    return windows[starts].to(options.device).long()


def new_model(options):
    torch.manual_seed(0)
    return GPT(options.layers, options.heads, options.context).to(options.device)


def train(model, batches):
    """Returns each step's loss, and the tokens per second after the first step."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, betas=(0.9, 0.95), fused=True)

    def step(batch):
        loss = model(batch)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    losses = [step(batches[0]).item()]  # loads kernels and builds plans, so it is not timed
    start = time.perf_counter()
    losses += torch.stack([step(batch) for batch in batches[1:]]).tolist()
    return losses, batches[1:, :, 1:].numel() / (time.perf_counter() - start)


def parse_options():
    gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--device", default="cuda" if gpu else "cpu", help="where to train")
    parser.add_argument("--steps", type=int, default=100 if gpu else 60, help="on each backend")
    parser.add_argument("--batch", type=int, default=16 if gpu else 4, help="sequences in a step")
    parser.add_argument("--context", type=int, default=2048 if gpu else 512, help="bytes in each")
    parser.add_argument("--layers", type=int, default=4 if gpu else 2, help="of the model")
    parser.add_argument("--heads", type=int, default=6 if gpu else 2, help="of 64 channels each")
    options = parser.parse_args()
    if options.steps < 2 or min(options.batch, options.context, options.layers, options.heads) < 1:
        parser.error("--steps must be at least 2, and every size at least 1")
    return options


def main():
    options = parse_options()
    torch.manual_seed(0)
    batches = read_batches(options)

    model = new_model(options)
    model(batches[0])
    selection = model.blocks[0].attention.last_selection
    print(selection, end="\n\n")

    shown = sorted({(options.steps - 1) * part // 4 for part in range(5)})
    print("loss at step", *(f"{step + 1:>6}" for step in shown), f"{'tokens/s':>12}")
    for backend, refusals in selection.refusals.items():
        if not refusals:
            with te_attn.use_backend(backend):
                losses, speed = train(new_model(options), batches)
            print(f"{backend:<12}", *(f"{losses[step]:6.3f}" for step in shown), f"{speed:12,.0f}")


if __name__ == "__main__":
    main()
