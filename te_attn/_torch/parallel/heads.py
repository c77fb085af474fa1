"""The a2a exchange: a rank trades its share of the tokens for a share of the heads."""

from __future__ import annotations

import math

from torch import Tensor

from te_attn._core.operands import Inputs, Rows
from te_attn._core.options import Options
from te_attn._torch.parallel import order
from te_attn._torch.parallel.group import Group


class HeadExchange:
    """Among consecutive ranks, whose tokens together are one shard for `ring_size` ranks."""

    def __init__(self, group: Group, ring_size: int, inputs: Inputs, options: Options) -> None:
        self.group, self.inputs = group, inputs
        share = inputs.q.shape[2] // group.size
        self.heads = slice(group.rank * share, (group.rank + 1) * share)
        self.options = options._replace(head_offset=options.head_offset + self.heads.start)

        def places(tensor: Tensor, rows: Rows) -> Tensor:
            starts = order.starts_of(rows) // ring_size if options.q_format == "thd" else None
            return order.by_rank(tensor.shape[1] * group.size, group.size, starts, tensor.device)

        self.q_places = places(inputs.q, inputs.q_rows)
        self.kv_places = places(inputs.k, inputs.kv_rows)

    def scatter(self, shapes_only: bool = False) -> Inputs:
        """This rank's heads. With `shapes_only`, nothing is sent and the values mean nothing."""
        inputs, ranks = self.inputs, self.group.size

        def trade(tensor: Tensor, places: Tensor, row_axis: int, head_axis: int) -> Tensor:
            shape = list(tensor.shape)
            copies = ranks // math.gcd(shape[head_axis], ranks)  # of a head that ranks share
            if shapes_only:
                shape[row_axis] *= ranks
                shape[head_axis] = shape[head_axis] * copies // ranks
                return tensor.new_empty(()).expand(shape)
            if copies > 1:
                tensor = tensor.repeat_interleave(copies, head_axis)
            parts = self.group.trade(tensor.unflatten(head_axis, (ranks, -1)).movedim(head_axis, 0))
            joined = parts.movedim(0, row_axis).flatten(row_axis, row_axis + 1)
            return joined.index_select(row_axis, order.inverse(places))

        def rows(side: Rows, places: Tensor) -> Rows:
            if side.padding is None:
                return side
            return Rows(padding=trade(side.padding[..., None], places, 1, 2).squeeze(2))

        def per_score(tensor: Tensor | None) -> Tensor | None:
            if tensor is None:
                return None
            if tensor.shape[2] != 1:
                return trade(tensor, self.q_places, 2, 1)
            return tensor if tensor.shape[1] == 1 else tensor[:, self.heads]

        return inputs._replace(
            q=trade(inputs.q, self.q_places, 1, 2),
            k=trade(inputs.k, self.kv_places, 1, 2),
            v=trade(inputs.v, self.kv_places, 1, 2),
            q_rows=rows(inputs.q_rows, self.q_places),
            kv_rows=rows(inputs.kv_rows, self.kv_places),
            bias=per_score(inputs.bias),
            mask=per_score(inputs.mask),
            slopes=None if inputs.slopes is None else inputs.slopes[:, self.heads].contiguous(),
            sink=None if inputs.sink is None else inputs.sink[self.heads],
        )

    def collect(self, out: Tensor, max_logit: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """From this rank's heads back to its tokens."""
        parts = out.index_select(1, self.q_places.flatten()).unflatten(1, self.q_places.shape)
        out = self.group.trade(parts.movedim(1, 0)).movedim(0, 2).flatten(2, 3)
        if max_logit is None:
            return out, None
        return out, self.group.trade(max_logit.expand(self.group.size, -1)).flatten()
