"""What `FlopCounterMode` counts for the ops: as for torch's own attention, hidden keys too."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from te_attn._core.operands import Operands, Rows
from te_attn._core.options import Options
from te_attn._torch.op import layout
from te_attn._torch.op.cache import are_plain
from te_attn._torch.op.schema import Schema


def register(forward: Schema, backward: Schema) -> None:
    def count_forward(*arguments: Any, **_: Any) -> int:
        like_scores, like_output = _products(*forward.read(arguments)[:2])
        return like_scores + like_output

    def count_backward(*arguments: Any, **_: Any) -> int:
        like_scores, like_output = _products(*backward.read(arguments)[:2])
        return 3 * like_scores + 2 * like_output  # the scores again, dq and dk; dp and dv

    ops = torch.ops.te_attn
    register_flop_formula([ops.attention, ops.inference], get_raw=True)(count_forward)
    register_flop_formula(ops.attention_backward, get_raw=True)(count_backward)


def _products(operands: Operands, options: Options) -> tuple[int, int]:
    """The operations of the product that gives the scores, and of that which gives the output."""
    inputs = layout.canonical(operands, options)
    batch, seq_q, heads, head_qk = inputs.q.shape
    seq_kv = inputs.k.shape[1]
    if options.kv_format == "paged":
        seq_kv *= inputs.page_table.shape[1]
    if options.q_format != "thd":
        scores = batch * seq_q * seq_kv
    elif _can_read(inputs.q_rows.cu_seqlens):
        scores = int((_lengths(inputs.q_rows) * _lengths(inputs.kv_rows)).sum())
    else:  # an upper bound
        scores = seq_q * (seq_kv if options.max_seqlen_kv is None else options.max_seqlen_kv)
    return 2 * heads * scores * head_qk, 2 * heads * scores * inputs.v.shape[3]


def _can_read(tensor: Tensor) -> bool:
    return are_plain([tensor]) and not tensor.is_meta


def _lengths(rows: Rows) -> Tensor:
    return rows.cu_seqlens.long().diff()
