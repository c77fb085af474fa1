"""What `FlopCounterMode` counts for the ops: as for torch's own attention, hidden keys too."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils.flop_counter import register_flop_formula

from te_attn._core.operands import Inputs
from te_attn._core.options import Options
from te_attn._torch.op import layout
from te_attn._torch.op.cache import are_plain
from te_attn._torch.op.schema import Schema


def register(names: list[str], schema: Schema, products: tuple[int, int]) -> None:
    """The ops take so many `products` over the keys' head size, and so many over the values'."""

    @register_flop_formula([getattr(torch.ops.te_attn, name) for name in names], get_raw=True)
    def count(*arguments: Any, **_: Any) -> int:
        operands, options, _own = schema.read(arguments)
        inputs = layout.canonical(operands, options)
        per_score = 2 * (products[0] * inputs.k.shape[3] + products[1] * inputs.v.shape[3])
        return per_score * inputs.q.shape[2] * _scores_per_head(inputs, options)


def _scores_per_head(inputs: Inputs, options: Options) -> int:
    (batch, seq_q), seq_kv = inputs.q.shape[:2], inputs.k.shape[1]
    if options.kv_format == "paged":
        seq_kv *= inputs.page_table.shape[1]
    if options.q_format != "thd":
        return batch * seq_q * seq_kv
    queries, keys = inputs.q_rows.cu_seqlens, inputs.kv_rows.cu_seqlens
    if are_plain([queries]) and not queries.is_meta:
        return int((queries.long().diff() * keys.long().diff()).sum())
    return seq_q * (seq_kv if options.max_seqlen_kv is None else options.max_seqlen_kv)  # a bound
