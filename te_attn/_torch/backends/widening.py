"""Runs e4m3 inputs on a backend that does not read them, by widening them first.

Every e4m3 value is exact in 16 bits. The keys' descale goes into the queries and the values' into
the output, so pages that sequences share are widened once, whatever their descales.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from te_attn._core.operands import Inputs, Operands, Results
from te_attn._core.options import Options
from te_attn._torch.op import layout


@dataclass
class Widening:
    launch: Any  # planned for separate q, k and v in the output's dtype
    options: Options

    def forward(self, operands: Any, results: Any) -> None:
        stored, results = Operands._make(operands), Results._make(results)
        inputs = _without_unused_pages(layout.canonical(stored, self.options))
        q, dtype = inputs.q, results.out.dtype
        for descale in (stored.q_descale, stored.k_descale):
            if descale is not None:
                q = q.to(layout.statistics_dtype(dtype)) * self._by_row(descale, inputs)
        inputs = inputs._replace(q=q.to(dtype), k=inputs.k.to(dtype), v=inputs.v.to(dtype))
        wide = layout.as_operands(inputs, self.options)
        stored = stored._replace(q=wide.q, k=wide.k, v=wide.v, page_table=wide.page_table)
        self.launch.forward(
            stored._replace(q_descale=None, k_descale=None, v_descale=None), results
        )
        if stored.v_descale is not None:
            out = layout.split_heads(results.out, inputs, self.options.q_format)
            out.mul_(self._by_row(stored.v_descale, inputs))

    def _by_row(self, descale: Tensor, inputs: Inputs) -> Tensor:
        """Broadcasts against the queries."""
        descale, (_, tokens, heads, _) = torch.atleast_2d(descale), inputs.q.shape
        descale = descale.repeat_interleave(heads // descale.shape[1], 1)[:, None, :, None]
        if self.options.q_format != "thd" or len(descale) <= 1:
            return descale if len(descale) else descale.new_ones(())
        rows = inputs.q_rows
        starts = rows.cu_seqlens if rows.starts is None else rows.starts
        places = torch.arange(tokens, dtype=torch.int32, device=starts.device)
        return descale[torch.searchsorted(starts[1:-1], places, right=True)].transpose(0, 1)


def _without_unused_pages(inputs: Inputs) -> Inputs:
    """So that a call on a few sequences does not widen a whole server's cache."""
    table = inputs.page_table
    if table is None or table.numel() >= len(inputs.k):
        return inputs
    pages = table.flatten().clamp(0, len(inputs.k) - 1)
    k, v = (x.view(torch.uint8).index_select(0, pages).view(x.dtype) for x in (inputs.k, inputs.v))
    in_order = torch.arange(len(pages), dtype=table.dtype, device=table.device)
    return inputs._replace(k=k, v=v, page_table=in_order.view(table.shape))
