"""A training step of GPT layers around a contestant's attention."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from te_attn._bench.case import Case
from te_attn._bench.entry import Entry
from te_attn._torch.internals import add_to_each


class Layer(nn.Module):
    def __init__(self, heads: int, head_size: int) -> None:
        super().__init__()
        width = heads * head_size
        self.heads = heads
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.projection = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, hidden: Tensor, entry: Entry) -> Tensor:
        qkv = self.qkv(hidden).unflatten(-1, (3, self.heads, -1)).unbind(-3)
        context = entry.arrange(entry.attend(*map(entry.arrange, qkv)))
        hidden = hidden + self.projection(context.flatten(2))
        return hidden + self.mlp(hidden)


class Model:
    """The same weights serve every contestant."""

    def __init__(self, case: Case) -> None:
        row = case.workload
        with case.device:
            layers = nn.ModuleList(Layer(row.heads, row.head_qk) for _ in range(row.layers))
        self.layers = layers.to(case.dtype)
        self.weights: list[Tensor] = list(layers.parameters())
        self.hidden = case.q.flatten(2)

    def step(self, entry: Entry) -> None:
        """Forward, backward and a plain gradient step."""
        hidden = self.hidden
        for layer in self.layers:
            hidden = layer(hidden, entry)
        grads = torch.autograd.grad(hidden.square().mean(), self.weights)
        with torch.no_grad():
            add_to_each(self.weights, grads, alpha=-1e-4)
