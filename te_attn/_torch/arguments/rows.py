"""Checks what says which rows are real: cumulative lengths, or a padding mask."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from te_attn._core.operands import Rows
from te_attn._torch.arguments.qkv import Sizes
from te_attn._torch.arguments.scalars import tensor


def given_rows(cu_seqlens: Any, padded: Any) -> Rows:
    """One side's lengths, unchecked. Padded lengths that are the real ones leave no gaps."""
    return Rows(cu_seqlens, None if padded is cu_seqlens else padded)


def thd_rows(queries: Rows, keys: Rows) -> tuple[Rows, Rows]:
    if queries.cu_seqlens is None or keys.cu_seqlens is None:
        name = "cu_seqlens_q" if queries.cu_seqlens is None else "cu_seqlens_kv"
        raise ValueError(f"{name} is None; qkv_format 'thd' expects a tensor of [batch + 1]")
    batch = cumulative("cu_seqlens_q", queries.cu_seqlens, None).shape[0] - 1
    cumulative("cu_seqlens_kv", keys.cu_seqlens, batch)
    for side, rows in (("q", queries), ("kv", keys)):
        if rows.starts is not None:
            cumulative(f"cu_seqlens_{side}_padded", rows.starts, batch)
    return queries, keys


def dense_rows(queries: Rows, keys: Rows, sizes: Sizes, is_self: bool) -> tuple[Rows, Rows]:
    """Those of bshd and sbhd, given at least one of the lengths."""
    for side, rows in (("q", queries), ("kv", keys)):
        if rows.starts is not None:
            raise ValueError(
                f"cu_seqlens_{side}_padded is given; expected None unless qkv_format is 'thd'"
            )
        if rows.cu_seqlens is not None:
            cumulative(f"cu_seqlens_{side}", rows.cu_seqlens, sizes.batch)
    if is_self and sizes.seq_q == sizes.seq_kv:  # either side's lengths serve for both
        queries = keys if queries.cu_seqlens is None else queries
        keys = queries if keys.cu_seqlens is None else keys
    return queries, keys


def masked_rows(mask: Any, sizes: Sizes, is_self: bool, device: torch.device) -> tuple[Rows, Rows]:
    """Those that a padding mask, or a pair of them, gives."""
    if not isinstance(mask, (tuple, list)):
        keys = Rows(padding=_padding("attention_mask", mask, sizes.batch, sizes.seq_kv, device))
        return keys if is_self and sizes.seq_q == sizes.seq_kv else Rows(), keys
    if len(mask) != 2:
        raise ValueError(f"attention_mask has {len(mask)} items; expected a pair (queries, keys)")
    return (
        Rows(padding=_padding("attention_mask[0]", mask[0], sizes.batch, sizes.seq_q, device)),
        Rows(padding=_padding("attention_mask[1]", mask[1], sizes.batch, sizes.seq_kv, device)),
    )


def boolean(name: str, value: object, device: torch.device | None) -> Tensor:
    mask = tensor(name, value, device)
    if mask.dtype != torch.bool:
        raise TypeError(f"{name} is {mask.dtype}; expected torch.bool, with True for hidden")
    return mask


def integers(name: str, value: object, device: torch.device | None = None) -> Tensor:
    checked = tensor(name, value, device)
    if checked.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} is {checked.dtype}; expected torch.int32 or torch.int64")
    return checked


def _padding(name: str, value: Any, batch: int, length: int, device: torch.device) -> Tensor | None:
    if value is None:
        return None
    mask = boolean(name, value, device)
    shape = mask.shape
    is_one_row = len(shape) == 2 or (len(shape) == 4 and shape[1] == 1 and shape[2] == 1)
    if not is_one_row or shape[-1] != length or (shape[0] != batch and shape[0] != 1):
        raise ValueError(
            f"{name} has shape {list(shape)}; expected {[batch, 1, 1, length]} for a padding mask. "
            "A mask of any other shape needs attn_mask_type 'arbitrary'"
        )
    return mask if shape[0] == batch else mask.expand(batch, *shape[1:])


def cumulative(name: str, value: object, batch: int | None) -> Tensor:
    lengths = integers(name, value)
    shape = lengths.shape
    if len(shape) != 1 or shape[0] == 0 or (batch is not None and shape[0] != batch + 1):
        expected = "[batch + 1]" if batch is None else f"[{batch + 1}], one more than the batch"
        raise ValueError(f"{name} has shape {list(shape)}; expected {expected}")
    return lengths
