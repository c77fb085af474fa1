"""Converts a `BlockMask` at its first use, and again when anything that it reads has changed.

Its `mask_mod` is traced at every call. The conversion is an op, so compiled graphs share it.
"""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from te_attn._core.score.program import POSITIONS, ScoreFunction
from te_attn._torch.arguments.scores import PreparedBlockMask, check_captured
from te_attn._torch.block_mask import BLOCK, BlockTables, make_tables
from te_attn._torch.internals import as_outside_an_op, count_changes
from te_attn._torch.score.evaluate import evaluate
from te_attn._torch.score.tracing import trace_mask_mod

_LISTS = ("kv_indices", "kv_num_blocks", "full_kv_indices", "full_kv_num_blocks")


def prepared(mask: Any, batch: int, heads: int) -> PreparedBlockMask:
    lists = [getattr(mask, name) for name in _LISTS if getattr(mask, name) is not None]
    function, captured = trace_mask_mod(mask.mask_mod, mask.kv_indices.device)
    check_captured(captured, mask.kv_indices.device)
    convert = torch.ops.te_attn.block_tables if torch.compiler.is_compiling() else _cached_tables
    sizes = [batch, heads, *mask.seq_lengths, *mask.BLOCK_SIZE]
    return PreparedBlockMask(convert(lists, function, captured, sizes), mask.seq_lengths)


class _Conversion(NamedTuple):
    request: tuple[str, list[int]]
    tensors: list[Tensor]  # all but the first, which is the entry's key
    stamps: list[Any]
    tables: BlockTables


_conversions = WeakIdKeyDictionary()  # by `kv_indices`, so that each goes with its mask


def _cached_tables(
    lists: list[Tensor], function: str, captured: list[Tensor], sizes: list[int]
) -> BlockTables:
    key, *tensors = read = [*lists, *captured]
    last = _conversions.get(key)
    if last and last.request == (function, sizes) and len(last.tensors) == len(tensors):
        pairs = zip([key, *last.tensors], read, last.stamps, strict=True)
        if all(_is_unchanged(*each) for each in pairs):
            return last.tables
    if key.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "block_mask is new or has changed, and converting it waits for the GPU; "
            "expected one call with it before a CUDA graph is captured"
        )
    with torch.inference_mode(False):  # a later call may save the tables for its backward
        tables = _convert(lists, ScoreFunction.from_text(function), captured, sizes)
    stamps = [each.clone() if each.is_inference() else count_changes(each) for each in read]
    _conversions[key] = _Conversion((function, sizes), tensors, stamps, tables)
    return tables


def _is_unchanged(old: Tensor, new: Tensor, stamp: Any) -> bool:
    """torch counts no changes to a tensor made in inference mode, so its values are compared."""
    if isinstance(stamp, Tensor):
        return stamp.device == new.device and torch.equal(stamp, new)
    return old is new and stamp == count_changes(new)


def _convert(
    lists: list[Tensor], function: ScoreFunction, captured: Sequence[Tensor], sizes: list[int]
) -> BlockTables:
    device = lists[0].device
    captured = [each.to(device)[(None,) * (4 - each.dim())] for each in captured]

    def load(slot: int, indices: Sequence[Tensor]) -> Tensor:
        return captured[slot][tuple(indices)]

    def mask_mod(*positions: Tensor) -> Tensor:
        arguments = dict(
            zip(POSITIONS, positions, strict=True), score=torch.zeros((), device=device)
        )
        return evaluate(function, function.program.result, arguments, captured, load).sum() != 0

    leading = _batch_and_heads(lists[0], function, sizes)
    named: dict[str, Any] = dict.fromkeys(_LISTS)
    for name, each in zip(_LISTS, lists, strict=False):
        named[name] = each.expand(*leading, *each.shape[-2 if "indices" in name else -1 :])
    mask = SimpleNamespace(mask_mod=mask_mod, seq_lengths=sizes[2:4], BLOCK_SIZE=sizes[4:], **named)
    return make_tables(mask)


def _batch_and_heads(indices: Tensor, function: ScoreFunction, sizes: list[int]) -> list[int]:
    """FlexAttention gives `mask_mod` the true batch and head, even if the mask has one of each."""
    read = {step.operation for step in function.program.steps}
    axes = zip(POSITIONS[:2], (1, 1, *indices.shape)[-4:], sizes, strict=False)
    return [whole if name in read and size == 1 else size for name, size, whole in axes]


@torch.library.custom_op(
    "te_attn::block_tables", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe]
)
def _block_tables(
    lists: list[Tensor], function: str, captured: list[Tensor], sizes: list[int]
) -> tuple[Tensor, Tensor, Tensor]:
    """Copies, as a graph may reuse the memory of an op's results."""
    with as_outside_an_op():
        blocks, bits, order = _cached_tables(lists, function, captured, sizes)
    return blocks.clone(), bits.clone(), order.clone()


@_block_tables.register_fake
def _(lists: list[Tensor], function: str, captured: Any, sizes: list[int]) -> tuple[Tensor, ...]:
    batch, heads = _batch_and_heads(lists[0], ScoreFunction.from_text(function), sizes)
    rows, columns = ((length + BLOCK - 1) // BLOCK for length in sizes[2:4])
    slots = torch.library.get_ctx().new_dynamic_size(min=1)
    return (
        lists[0].new_empty((batch, heads, rows, columns), dtype=torch.int32),
        lists[0].new_empty((2, slots, BLOCK), dtype=torch.int64),
        lists[0].new_empty(
            (batch * heads, 2, 4, 1 + torch.sym_max(rows, columns)), dtype=torch.int32
        ),
    )
