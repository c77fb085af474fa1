"""Turns FlexAttention's `BlockMask` into the tables that csrc/common/packed_mask.h reads."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from te_attn._torch.internals import indexing_as_in_flex_attention

BLOCK = 64
_FULL, _HIDDEN, _PARTIAL = 1, 2, 3  # so the state of several blocks is the union of their bits
_STATE_BITS, _RUN_BITS = 2, 14
_TALLEST_TILE = 4  # in blocks
_OUTLIER = 8  # times the mean weight
_BLOCKS_PER_EVALUATION, _ENTRIES_PER_STEP = 1 << 10, 1 << 22  # these bound the temporaries


class BlockTables(NamedTuple):
    blocks: Tensor  # int32 [batch, heads, query blocks, key blocks]: each one's `MaskEntry`
    bits: Tensor  # int64 [by query or by key, slots, 64]; blocks that are alike share a slot
    # int32 [batch * heads, queries or keys, a tile's height in blocks - 1, 1 + tiles]: the number
    # of outliers, then the tiles from the heaviest down.
    order: Tensor


@torch.no_grad()
def make_tables(mask: Any) -> BlockTables:
    """`mask_mod` is given 0 for a batch or head axis of size 1. This waits for the device."""
    coarse = states = _listed_states(mask)
    for axis, size, length in zip((2, 3), mask.BLOCK_SIZE, mask.seq_lengths, strict=True):
        states = _regrouped(states, axis, size, length)
    blocks = states.to(torch.int32, memory_format=torch.contiguous_format)
    bits = _resolve_partial_blocks(blocks, mask, coarse)
    matrices = blocks.flatten(0, 1)
    orders = []
    for some in matrices.split(max(1, _ENTRIES_PER_STEP // matrices[0].numel())):
        orders.append(_order_tiles(some != _HIDDEN))
        _note_hidden_runs(some)
    order = torch.cat(orders)
    order[..., 0] = order[..., 0].amax(0)  # the same in every matrix, to keep the numbering simple
    return BlockTables(blocks, bits, order)


def hidden_scores(blocks: Tensor, bits: Tensor, seq_q: int, seq_kv: int) -> Tensor:
    """The dense mask, in which True hides."""
    query, key = (torch.arange(length, device=blocks.device) for length in (seq_q, seq_kv))
    rows = blocks[:, :, (query // BLOCK).clamp(max=blocks.shape[2] - 1)]
    state = rows & _PARTIAL
    words = bits[0][(rows >> _STATE_BITS) * (state == _PARTIAL), query[:, None] % BLOCK]
    words = torch.where(state == _PARTIAL, words, -(state == _FULL).long())
    return words[..., (key // BLOCK).clamp(max=blocks.shape[3] - 1)] >> key % BLOCK & 1 == 0


def _listed_states(mask: Any) -> Tensor:
    """Of the mask's own blocks, as uint8 [batch, heads, query blocks, key blocks]."""
    pairs = zip(mask.seq_lengths, mask.BLOCK_SIZE, strict=True)
    rows, columns = (-(-length // size) for length, size in pairs)
    if mask.kv_indices.dim() > 4 or mask.kv_indices.shape[-2] < rows or 0 in (rows, columns):
        raise ValueError(
            f"the BlockMask has kv_indices of shape {list(mask.kv_indices.shape)} for lengths "
            f"{list(mask.seq_lengths)}; expected lengths above 0, and [batch, heads, {rows}, any]"
        )
    partial = _is_listed(mask.kv_num_blocks, mask.kv_indices, rows, columns)
    states = partial.to(torch.uint8) + _HIDDEN
    if mask.full_kv_indices is None:
        return states
    full = _is_listed(mask.full_kv_num_blocks, mask.full_kv_indices, rows, columns)
    return torch.where(full, _FULL, states)


def _is_listed(counts: Tensor, indices: Tensor, rows: int, columns: int) -> Tensor:
    """Entries past a row's count hold anything."""
    indices, counts = indices[..., :rows, :], counts[..., :rows, None]
    is_valid = (torch.arange(indices.shape[-1], device=indices.device) < counts) & (indices >= 0)
    targets = torch.where(is_valid, indices.clamp(max=columns), columns).long()
    listed = is_valid.new_zeros((*targets.shape[:-1], columns + 1)).scatter_(-1, targets, True)
    return listed[(None,) * (4 - listed.dim())][..., :columns]


def _regrouped(states: Tensor, axis: int, size: int, length: int) -> Tensor:
    """From blocks of `size` along one axis to ours."""
    starts = torch.arange(0, length, BLOCK, device=states.device)
    first, last = starts // size, (starts + BLOCK - 1).clamp(max=length - 1) // size
    merged = states.index_select(axis, first)
    for step in range(1, int((last - first).max()) + 1):
        merged |= states.index_select(axis, torch.minimum(first + step, last))
    return merged


def _resolve_partial_blocks(blocks: Tensor, mask: Any, coarse: Tensor) -> Tensor:
    """Evaluates those that may be partial, and writes their true entries. Gives the bits."""
    places = (blocks == _PARTIAL).nonzero()
    found = [places.new_zeros((1, 2 * BLOCK))]  # so that there is always a slot
    slots, states, count = [], [], 1
    for some in places.split(_BLOCKS_PER_EVALUATION) if len(places) else ():
        visible = _evaluate(mask, coarse, *some.unbind(1))
        flat = visible.flatten(1)
        state = flat.any(1) * _FULL + ~flat.all(1) * _HIDDEN
        words = torch.cat((_packed(visible), _packed(visible.mT)), 1) * (state == _PARTIAL)[:, None]
        distinct, slot = words.unique(dim=0, return_inverse=True)
        found.append(distinct)
        slots.append(slot + count)
        states.append(state)
        count += len(distinct)
    bits, final_slots = torch.cat(found).unique(dim=0, return_inverse=True)
    if slots:
        state, slot = torch.cat(states), final_slots[torch.cat(slots)]
        blocks[places.unbind(1)] = (state | (slot << _STATE_BITS) * (state == _PARTIAL)).int()
    return bits.unflatten(1, (2, BLOCK)).transpose(0, 1).contiguous()


def _evaluate(
    mask: Any, coarse: Tensor, batch: Tensor, head: Tensor, row: Tensor, column: Tensor
) -> Tensor:
    """[blocks, 64, 64]. Positions past the end repeat the last."""
    within = torch.arange(BLOCK, device=row.device)
    query = (row[:, None] * BLOCK + within).clamp(max=mask.seq_lengths[0] - 1)
    key = (column[:, None] * BLOCK + within).clamp(max=mask.seq_lengths[1] - 1)
    by_key = torch.vmap(mask.mask_mod, (None, None, None, 0))
    with indexing_as_in_flex_attention():
        shown = torch.vmap(torch.vmap(by_key, (None, None, 0, None)))(batch, head, query, key)
    if shown.dtype != torch.bool or shown.dim() != 3:
        raise TypeError(
            f"mask_mod returns {shown.dtype} of shape {list(shown.shape[3:])} for one score; "
            "expected one boolean"
        )
    query_size, key_size = mask.BLOCK_SIZE
    if query_size % BLOCK == 0 and key_size % BLOCK == 0:
        return shown
    rows, columns = (query // query_size)[:, :, None], (key // key_size)[:, None]
    listed = coarse[batch[:, None, None], head[:, None, None], rows, columns]
    return (listed == _FULL) | (listed == _PARTIAL) & shown


def _packed(visible: Tensor) -> Tensor:
    """The last axis as the bits of an int64."""
    places = torch.arange(8, dtype=torch.uint8, device=visible.device)
    octets = visible.contiguous().view(torch.uint8).unflatten(-1, (8, 8))
    return (octets << places).sum(-1, dtype=torch.uint8).view(torch.int64).squeeze(-1)


def _note_hidden_runs(entries: Tensor) -> None:
    """These let a kernel jump over a hidden stretch, however long the sequence is."""
    is_visible = entries != _HIDDEN
    for axis, shift in ((2, _STATE_BITS), (1, _STATE_BITS + _RUN_BITS)):
        index = torch.arange(entries.shape[axis], dtype=torch.int32, device=entries.device)
        index = index if axis == 2 else index[:, None]
        last_visible = torch.where(is_visible, index, -1).cummax(axis).values
        entries |= (index - last_visible).clamp_(max=(1 << _RUN_BITS) - 1) << shift


def _order_tiles(is_visible: Tensor) -> Tensor:
    """`BlockTables.order` for some matrices."""
    shape = (len(is_visible), 2, _TALLEST_TILE, 1 + max(is_visible.shape[1:]))
    order = is_visible.new_zeros(shape, dtype=torch.int32)
    for side, rows in enumerate((is_visible, is_visible.mT)):
        for height in range(1, _TALLEST_TILE + 1):
            tiles = pad(rows, (0, 0, 0, -rows.shape[1] % height)).unflatten(1, (-1, height))
            weight = tiles.any(2).sum(2, dtype=torch.float32)
            target = order[:, side, height - 1]
            target[:, 0] = (weight > _OUTLIER * weight.mean(1, keepdim=True)).sum(1)
            # Tiles of about the same weight keep their order, as neighbours read the same columns.
            grade = (4 * weight.log2()).floor()
            target[:, 1 : 1 + grade.shape[1]] = grade.argsort(dim=1, descending=True, stable=True)
    return order
