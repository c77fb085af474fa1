"""Cuts attention into blocks: one chunk of the queries against one chunk of the keys."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from te_attn._core.operands import Inputs, Rows
from te_attn._core.options import Options
from te_attn._torch.parallel import order
from te_attn._torch.parallel.group import Group
from te_attn._torch.parallel.lengths import LengthsMatch


class Block(NamedTuple):
    """A call for a backend, and where it lies."""

    inputs: Inputs
    options: Options
    q_half: int
    kv_half: int
    kv_chunk: int


class Blocks:
    """One rank's blocks. Its tensors hold all its early chunks, then all its late ones."""

    def __init__(self, group: Group, inputs: Inputs, options: Options, match: LengthsMatch) -> None:
        self.group, self.chunks = group, 2 * group.size
        self.sizes = (inputs.q.shape[1] // 2, inputs.k.shape[1] // 2)
        self.packed = options.q_format == "thd"
        has_diagonal = options.window != (-1, -1) or options.bias_type == "alibi"
        self.is_shifted = has_diagonal and options.bottom_right and not match.real_length
        # Whether the diagonal joins the corners of the blocks that pair a chunk with itself.
        self.is_aligned = match.stored_length and not self.is_shifted
        self.options = options._replace(
            bottom_right=False,
            # Bounds beyond a chunk's size all mean the same, and so should share a plan.
            max_seqlen_q=_at_most(options.max_seqlen_q, self.sizes[0]),
            max_seqlen_kv=_at_most(options.max_seqlen_kv, self.sizes[1]),
        )
        self.q_rows = self._rows_by_chunk(inputs.q, inputs.q_rows)
        self.kv_rows = self._rows_by_chunk(inputs.k, inputs.kv_rows)
        if self.is_aligned:  # sharing the offsets tells a backend that they cancel
            pairs = zip(self.q_rows, self.kv_rows, strict=True)
            self.kv_rows = [keys._replace(offsets=queries.offsets) for queries, keys in pairs]

    def align_bottom_right(self, inputs: Inputs) -> None:
        """Move the positions so that the last real query meets the last real key."""
        shift = self._ends(inputs.k, inputs.kv_rows) - self._ends(inputs.q, inputs.q_rows)
        for side, move in ((self.q_rows, shift.relu()), (self.kv_rows, (-shift).relu())):
            for chunk, rows in enumerate(side):
                side[chunk] = rows._replace(offsets=rows.offsets + move)

    def against(self, inputs: Inputs, source: int, shard: Sequence[Tensor]) -> Iterator[Block]:
        """Those that may hold a visible score, given the keys of rank `source`."""
        for q_chunk in order.chunks_of(self.group.rank, self.group.size):
            for kv_chunk in order.chunks_of(source, self.group.size):
                if self._window(q_chunk - kv_chunk) is not None:
                    yield self._block(inputs, shard, q_chunk, kv_chunk)

    def kinds(self, inputs: Inputs) -> list[Block]:
        """One of each kind that any rank meets, and so the same list on all."""
        steps = {
            (window, step == 0): step
            for step in range(1 - self.chunks, self.chunks)
            if (window := self._window(step)) is not None
        }
        shard = shard_of(inputs)
        return [self._block(inputs, shard, max(n, 0), max(-n, 0)) for n in steps.values()]

    def scores_of(self, tensor: Tensor, q_half: int, kv_chunk: int) -> Tensor:
        """A block's part of a bias or mask, which has this rank's queries and all keys."""
        for axis, index, size in ((2, q_half, self.sizes[0]), (3, kv_chunk, self.sizes[1])):
            if tensor.shape[axis] != 1:
                tensor = tensor.narrow(axis, index * size, size)
        return tensor

    def _block(self, inputs: Inputs, shard: Sequence[Tensor], q_chunk: int, kv_chunk: int) -> Block:
        q_half, kv_half = q_chunk // self.group.size, kv_chunk // self.group.size
        k, v, *padding = (half(tensor, kv_half) for tensor in shard)
        q_rows, kv_rows = self.q_rows[q_chunk], self.kv_rows[kv_chunk]
        if inputs.q_rows.padding is not None:
            q_rows = q_rows._replace(padding=half(inputs.q_rows.padding, q_half).contiguous())
        if padding:
            kv_rows = kv_rows._replace(padding=padding[0].contiguous())
        bias, mask = (
            None if tensor is None else self.scores_of(tensor, q_half, kv_chunk)
            for tensor in (inputs.bias, inputs.mask)
        )
        inputs = inputs._replace(
            q=half(inputs.q, q_half),
            k=k,
            v=v,
            q_rows=q_rows,
            kv_rows=kv_rows,
            bias=bias,
            mask=mask,
            sink=inputs.sink if q_chunk == kv_chunk else None,  # so that a row meets it once
        )
        window = self._window(q_chunk - kv_chunk)
        assert window is not None
        mask_type = self.options.mask_type.removesuffix("_bottom_right")
        if window[1] == -1:
            mask_type = {"causal": "no_mask", "padding_causal": "padding"}.get(mask_type, mask_type)
        options = self.options._replace(window=window, mask_type=mask_type)
        return Block(inputs, options, q_half, kv_half, kv_chunk)

    def _window(self, step: int) -> tuple[int, int] | None:
        """The bounds that cut keys `step` chunks before their queries; None if all are hidden."""
        left, right = self.options.window
        if not self.is_aligned:
            return left, right
        longest = max(self.sizes[0], 1)
        sizes = (1, longest) if self.packed else (longest,)
        lowest = min(-step * size - (size - 1) for size in sizes)
        highest = max(-step * size + (size - 1) for size in sizes)
        if 0 <= right < lowest or 0 <= left < -highest:
            return None
        return left if left < -lowest else -1, right if right < highest else -1

    def _rows_by_chunk(self, tensor: Tensor, rows: Rows) -> list[Rows]:
        starts = order.starts_of(rows) // self.chunks if self.packed else None
        sizes = _filled(tensor, tensor.shape[1] // 2) if starts is None else starts.diff()
        offsets = torch.arange(self.chunks, dtype=torch.int32, device=sizes.device)[:, None] * sizes
        if rows.cu_seqlens is None:
            return [Rows(offsets=line) for line in offsets]
        lengths = (rows.cu_seqlens.diff() - offsets).relu().minimum(sizes)
        totals = torch.nn.functional.pad(lengths, (1, 0)).cumsum(1, dtype=torch.int32)
        return [Rows(cu, starts, None, line) for cu, line in zip(totals, offsets, strict=True)]

    def _ends(self, tensor: Tensor, rows: Rows) -> Tensor:
        """One past the last real row of each whole sequence."""
        tokens = tensor.shape[1] * self.group.size
        if rows.cu_seqlens is not None:
            return rows.cu_seqlens.diff()
        if rows.padding is None or not tokens:
            return _filled(tensor, tokens)
        places = order.by_rank(tokens, self.group.size, None, tensor.device)[self.group.rank]
        return self.group.maximum(torch.where(rows.padding, 0, places + 1).amax(1).int())


def shard_of(inputs: Inputs) -> list[Tensor]:
    """What other ranks need from this one: keys, values, and their padding mask if any."""
    return [tensor for tensor in (inputs.k, inputs.v, inputs.kv_rows.padding) if tensor is not None]


def half(tensor: Tensor, index: int) -> Tensor:
    size = tensor.shape[1] // 2
    return tensor.narrow(1, index * size, size)


def _filled(tensor: Tensor, value: int) -> Tensor:
    return tensor.new_full(tensor.shape[:1], value, dtype=torch.int32)


def _at_most(length: int | None, limit: int) -> int | None:
    return None if length is None else min(length, limit)
