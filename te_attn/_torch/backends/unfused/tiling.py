"""Cuts a problem into blocks of scores of bounded size, and moves rows in and out of them.

A tile is a run of one sequence's queries. The tiles of a group are computed together, and read
their keys once.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from te_attn._core.operands import Inputs, Rows
from te_attn._core.problem import Problem
from te_attn._torch.indexing import indexed

# The most elements in one block of scores, and in one group's keys, wherever there is a choice.
BUDGET = {"cpu": 1 << 21, "cuda": 1 << 26}
MAX_TILE_ROWS = 1024  # shorter tiles skip more of what a causal mask or a window hides
# The elements of work beyond which waiting for a GPU's lengths costs less than not knowing them.
WORTH_A_WAIT = 1 << 24
_UNBOUNDED = 1 << 29


def is_remote(tensor: Tensor) -> bool:
    """Whether reading its values makes the host wait."""
    return tensor.is_cuda


class Group(NamedTuple):
    """Tiles that are computed together."""

    sequences: slice | Tensor  # each tile's
    first_rows: Tensor | None  # each tile's, where the queries are packed
    steps: list[tuple[range, range]]  # each block's rows, counted from `first_rows`, and keys


class Picked(NamedTuple):
    """Some rows of each tile, as an index into a tensor of [entries, rows, heads, d]."""

    entries: slice | Tensor
    rows: slice | Tensor
    hidden: Tensor | None  # [tiles, rows]: those that are not real

    def take(self, source: Tensor, dtype: torch.dtype) -> Tensor:
        """Contiguous [tiles, heads, rows, d], with zeros for whatever padding holds."""
        picked = indexed(source, (self.entries, self.rows))
        if picked.element_size() == 1:  # e4m3, which cannot be filled
            picked = picked.to(dtype)
        taken = self._cleared(picked).transpose(1, 2)
        return taken.to(dtype, memory_format=torch.contiguous_format).contiguous()

    def put(self, target: Tensor, values: Tensor, in_order: bool = False) -> None:
        """Store [tiles, heads, rows, d] in a `Side.collector`."""
        values = self._cleared(values.transpose(1, 2))
        if isinstance(self.entries, slice) or isinstance(self.rows, slice):
            target[self.entries, self.rows] = values
        else:
            index = (self.entries * target.shape[1] + self.rows).flatten()
            add_rows(target.flatten(0, 1), index, values.flatten(0, 1).to(target.dtype), in_order)

    def _cleared(self, values: Tensor) -> Tensor:
        return (
            values if self.hidden is None else values.masked_fill(self.hidden[..., None, None], 0)
        )


def add_rows(target: Tensor, index: Tensor, rows: Tensor, in_order: bool) -> None:
    """`in_order` asks for the same bits on every run, though an index may come twice."""
    if in_order and target.is_cuda:
        target.index_put_((index,), rows, accumulate=True)  # it sorts, and uses no atomics
    else:
        target.index_add_(0, index, rows)


class Side:
    """Where the queries, or the keys and values, of each sequence are stored."""

    def __init__(
        self,
        tensor: Tensor,
        rows: Rows,
        spans: Tensor,
        is_packed: bool,
        gathers: bool,
        page_table: Tensor | None = None,
    ) -> None:
        self.entries, self.capacity = tensor.shape[:2]
        self.rows, self.is_packed, self.page_table = rows, is_packed, page_table
        self.starts, self.ends = spans[:, 0], spans[:, 2]
        self.gathers = gathers

    def pick(self, sequences: slice | Tensor, rows: range, first: Tensor | None = None) -> Picked:
        """These rows of each sequence, counted from `first` if it is given."""
        run = slice(rows.start, rows.stop)
        if not self.gathers and self.rows.cu_seqlens is None:
            padding = self.rows.padding
            return Picked(sequences, run, None if padding is None else padding[sequences, run])
        positions = torch.arange(rows.start, rows.stop, device=self.ends.device)[None]
        if first is not None:
            positions = positions + first[:, None]
        hidden = positions >= self.ends[sequences, None]
        if not self.gathers:
            return Picked(sequences, run, hidden)
        if self.rows.padding is not None:
            hidden |= self.rows.padding[sequences, run]
        return Picked(*self._locate(sequences, positions), hidden)

    def _locate(self, sequences: slice | Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        # Rows that are not real wrap around to some valid place, to which they add zero.
        rows = (self.starts[sequences, None] + positions) % self.capacity
        if self.page_table is not None:
            pages = self.page_table[sequences][:, positions[0] // self.capacity]
            return pages.long().clamp(0, self.entries - 1), rows
        if self.is_packed:
            return torch.zeros_like(rows), rows
        assert isinstance(sequences, Tensor)
        return sequences[:, None], rows

    def collector(self, target: Tensor, dtype: torch.dtype) -> Tensor:
        """What to `put` rows into: `target`, or zeros to be copied into it at the end."""
        if self.gathers:
            return target.new_zeros(target.shape, dtype=dtype)
        target[len(self.ends) :].zero_()  # a cache may have more entries than the batch
        return target


class Tiling:
    """The groups of a problem. `spans` is int32 [batch, 2, 4], as csrc/common/ranges.h has it."""

    def __init__(self, problem: Problem, inputs: Inputs, spans: Tensor) -> None:
        self.problem, self.spans = problem, spans
        self.budget = BUDGET[spans.device.type]
        if problem.score_function:  # its derivative may keep a block for each of its steps
            self.budget //= max(1, len(problem.score_function.program.steps) // 4)
        packed_q, packed_kv = problem.q_format == "thd", problem.kv_format == "thd"
        gathers_kv = packed_q or packed_kv or inputs.page_table is not None
        self.q = Side(inputs.q, inputs.q_rows, spans[:, 0], packed_q, packed_q)
        self.kv = Side(
            inputs.k, inputs.kv_rows, spans[:, 1], packed_kv, gathers_kv, inputs.page_table
        )
        self.seq_q, self.seq_kv = problem.seq_q, problem.seq_kv
        self.with_queries = problem.batch  # the most sequences that can have any
        if problem.is_empty:
            self.seq_kv = 0
        elif self._should_read_lengths():
            ends = spans[:, :, 2].cpu()
            longest_q, longest_kv = ends.amax(0).tolist()
            self.with_queries = max(1, int(ends[:, 0].count_nonzero()))
            if inputs.bias is not None or inputs.mask is not None:  # which end at the bounds
                longest_q, longest_kv = min(longest_q, self.seq_q), min(longest_kv, self.seq_kv)
            self.seq_q, self.seq_kv = longest_q if packed_q else self.seq_q, longest_kv

    def _should_read_lengths(self) -> bool:
        """On a GPU: only if a whole buffer or cache is all that bounds a large call's lengths."""
        problem = self.problem
        if problem.padding != "cu_seqlens":
            return False
        if not is_remote(self.spans):
            return True
        if problem.kv_format == "thd":
            is_loose = problem.batch > 1 and problem.seq_kv >= problem.tokens_kv
        else:
            is_loose = self.kv.page_table is not None or problem.seq_q < problem.seq_kv
        queries = problem.tokens_q or problem.batch * problem.seq_q
        per_key = max(queries * problem.heads, problem.batch * problem.kv_heads * problem.head_qk)
        is_capturing = self.spans.is_cuda and torch.cuda.is_current_stream_capturing()
        return is_loose and per_key * problem.seq_kv > WORTH_A_WAIT and not is_capturing

    def pick_keys(self, group: Group) -> Picked:
        """Those outside every query's window count as hidden: a cache may have freed them."""
        problem, picked = self.problem, self.kv.pick(group.sequences, range(self.seq_kv))
        is_square = problem.padding == "none" and problem.seq_q == problem.seq_kv
        if problem.window == (-1, -1) or (is_square and not problem.has_offsets):
            return picked
        _, q_first, q_end, q_position, _, _, kv_end, kv_position = (
            self.spans[group.sequences].flatten(1).T[..., None]
        )
        diagonal = q_position - kv_position + (kv_end - q_end) * problem.bottom_right
        keys = torch.arange(self.seq_kv, device=self.spans.device) - diagonal
        left, right = (_UNBOUNDED if bound < 0 else bound for bound in problem.window)
        unseen = (keys < q_first - left) | (keys >= q_end + right)
        return picked._replace(hidden=unseen if picked.hidden is None else unseen | picked.hidden)

    def groups(self) -> Iterator[Group]:
        if 0 in (self.problem.batch, self.seq_q, self.q.capacity):
            return iter(())
        return self._packed_groups() if self.q.is_packed else self._dense_groups()

    def _dense_groups(self) -> Iterator[Group]:
        height, width = self._tile_rows_and_tiles_per_group(self.seq_q)
        runs = [range(at, min(at + height, self.seq_q)) for at in range(0, self.seq_q, height)]
        steps = [(rows, self._keys_in_reach(rows)) for rows in runs]
        for first in range(0, self.problem.batch, width):
            yield Group(slice(first, min(first + width, self.problem.batch)), None, steps)

    def _packed_groups(self) -> Iterator[Group]:
        """Tiles of the average length at most: then they have under twice the buffer's rows."""
        batch, tokens = self.with_queries, self.q.capacity
        height, width = self._tile_rows_and_tiles_per_group(min(-(-tokens // batch), self.seq_q))
        counts = (self.q.ends + (height - 1)) // height
        ends = counts.cumsum(0)
        most = min((tokens + batch * (height - 1)) // height, batch * -(-self.seq_q // height))
        tiles = torch.arange(most if is_remote(ends) else int(ends[-1]), device=ends.device)
        sequences = torch.searchsorted(ends, tiles, right=True).clamp(max=len(ends) - 1)
        first_rows = (tiles - (ends - counts)[sequences]) * height
        steps = [(range(height), range(self.seq_kv))]
        for at in range(0, len(tiles), width):
            yield Group(sequences[at : at + width], first_rows[at : at + width], steps)

    def _tile_rows_and_tiles_per_group(self, most_rows: int) -> tuple[int, int]:
        problem = self.problem
        head_size = max(problem.head_qk, problem.head_v)
        per_row = problem.heads * max(self.seq_kv, head_size)
        height = max(1, min(self.budget // per_row, most_rows, MAX_TILE_ROWS))
        per_tile = max(per_row * height, self.seq_kv * problem.kv_heads * head_size)
        return height, max(1, self.budget // per_tile)

    def _keys_in_reach(self, rows: range) -> range:
        problem = self.problem
        depends_on_lengths = problem.bottom_right and problem.padding != "none"
        if problem.has_offsets or depends_on_lengths:
            return range(self.seq_kv)
        left, right = problem.window
        diagonal = problem.seq_kv - problem.seq_q if problem.bottom_right else 0
        begin = 0 if left < 0 else max(rows.start + diagonal - left, 0) // 8 * 8
        end = self.seq_kv if right < 0 else -(-(rows.stop + diagonal + right) // 8) * 8
        end = max(min(end, self.seq_kv), 0)
        return range(min(begin, end), end)
