"""Rows with a score function or a block mask, which are FlexAttention's ground."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from te_attn._bench.workload import Workload, make_row

MaskMod = Callable[[Any, Any, Tensor, Tensor], Tensor]
ScoreFn = Callable[[Tensor, Any, Tensor, Tensor, Tensor], Tensor]

_CAP = 30.0
_DOCUMENTS, _WINDOW, _FIRST_TOKENS, _PREFIX = 12, 1024, 4, 1024
_IMAGE_WIDTH, _NEIGHBOURHOOD = 128, 13
_BLOCK, _QUERIES_AT_ONCE = 128, 1024


def flexible_rows() -> Iterator[Workload]:
    row = partial(make_row, "flexible", heads=(16, 16))
    for name in ("slope", "tanh", "table"):
        for head in (64, 128):
            yield row(f"{name}-d{head}", 4, 4096, head=head, score_fn=name)
    lengths = {"documents": 16384, "window-first": 131072, "prefix": 8192, "neighbourhood": 16384}
    for name, seq in lengths.items():
        yield row(name, 1, seq, head=128, mask_type="arbitrary", mask_mod=name)


def make_score_fn(name: str, slopes: Tensor, table: Tensor | None) -> ScoreFn:
    """`table` is [heads, 2 * length - 1]."""
    if table is not None:
        middle = table.size(1) // 2
        return lambda score, _, head, query, key: score + table[head, query - key + middle]
    if name == "slope":
        return lambda score, _, head, query, key: score + slopes[head] * (key - query)
    return lambda score, *_: _CAP * torch.tanh(score / _CAP)


def make_mask_mod(name: str, length: int, device: torch.device) -> MaskMod:
    if name == "documents":
        starts = torch.randperm(length, generator=torch.Generator().manual_seed(0))[
            : _DOCUMENTS - 1
        ]
        owner = torch.bucketize(torch.arange(length), starts.sort().values).int().to(device)
        return lambda _, __, query, key: (query >= key) & (owner[query] == owner[key])
    return {"window-first": _window_first, "prefix": _prefix, "neighbourhood": _neighbourhood}[name]


def _window_first(batch: Any, head: Any, query: Tensor, key: Tensor) -> Tensor:
    return (query >= key) & ((query - key < _WINDOW) | (key < _FIRST_TOKENS))


def _prefix(batch: Any, head: Any, query: Tensor, key: Tensor) -> Tensor:
    return (query >= key) | (key < _PREFIX)


def _neighbourhood(batch: Any, head: Any, query: Tensor, key: Tensor) -> Tensor:
    """At the image's edges the square moves inward, so every pixel sees as many."""
    reach = _NEIGHBOURHOOD // 2

    def is_near(own: Tensor, other: Tensor) -> Tensor:
        return (own.clamp(reach, _IMAGE_WIDTH - 1 - reach) - other).abs() <= reach

    near_row = is_near(query // _IMAGE_WIDTH, key // _IMAGE_WIDTH)
    return near_row & is_near(query % _IMAGE_WIDTH, key % _IMAGE_WIDTH)


def count_by_block(mask_mod: MaskMod, length: int, device: torch.device) -> Tensor:
    """The visible scores in each block. `create_block_mask` would hold all of them at once."""
    keys = torch.arange(length, dtype=torch.int32, device=device)
    counts = []
    for queries in keys.split(_QUERIES_AT_ONCE):
        visible = mask_mod(0, 0, queries[:, None], keys).view(-1, _BLOCK, length // _BLOCK, _BLOCK)
        counts.append(visible.sum(3, dtype=torch.uint8).sum(1))
    return torch.cat(counts)


def make_block_mask(mask_mod: MaskMod, counts: Tensor) -> Any:
    from torch.nn.attention.flex_attention import BlockMask

    def listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
        blocks = blocks[None, None].int()
        return blocks.sum(3).int(), blocks.argsort(dim=3, descending=True, stable=True).int()

    is_full = counts == _BLOCK**2
    partial_blocks = listed((counts > 0) & ~is_full)
    return BlockMask.from_kv_blocks(*partial_blocks, *listed(is_full), _BLOCK, mask_mod)
