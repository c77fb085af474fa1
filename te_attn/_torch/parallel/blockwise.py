"""Attention of a rank's queries over every rank's keys, a block at a time."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from te_attn._core.operands import Inputs, Operands, Outputs, Rows, flatten, nest
from te_attn._torch.op import layout, views
from te_attn._torch.op.attend import gradient_needs, max_logit
from te_attn._torch.parallel import order
from te_attn._torch.parallel.blocks import Blocks, half, shard_of
from te_attn._torch.parallel.merge import Merge
from te_attn._torch.parallel.routes import AllGather, Ring, Shares, wide_zeros
from te_attn._torch.selection.record import Record


def attend_blockwise(
    inputs: Inputs, blocks: Blocks, route: Ring | AllGather, record: Record, **captured: Tensor
) -> tuple[Tensor, Tensor | None]:
    """The canonical output, and the max logit over all ranks."""

    def halves_apart(tensor: Tensor, rows: Rows) -> Tensor:
        starts = order.starts_of(rows) // route.group.size
        return order.by_chunk(tensor.shape[1], 2, starts, tensor.device).flatten()

    if blocks.is_shifted:
        blocks.align_bottom_right(inputs)
    if blocks.packed:
        queries = halves_apart(inputs.q, inputs.q_rows)
        keys = halves_apart(inputs.k, inputs.kv_rows)
        k, v = (tensor.index_select(1, keys) for tensor in (inputs.k, inputs.v))
        inputs = inputs._replace(q=inputs.q.index_select(1, queries), k=k, v=v)
    tensors = flatten(inputs)._replace(**captured)
    out, largest = _Blockwise.apply((blocks, route, record, gradient_needs(tensors)), *tensors)
    return out.index_select(1, order.inverse(queries)) if blocks.packed else out, largest


class _Blockwise(torch.autograd.Function):
    """Saves only this rank's tensors: the backward fetches the others' keys again."""

    @staticmethod
    def forward(ctx: Any, call: Any, *tensors: Tensor | None) -> tuple[Tensor, Tensor | None]:
        blocks, route, record, needs = call
        inputs, captured = nest(tensors), layout.keyword_operands(tensors)
        merges: dict[int, Merge] = {}
        backends = []
        for source, shard in route.shards(shard_of(inputs)):
            for block in blocks.against(inputs, source, shard):
                outputs, record.latest = views.forward(
                    block.inputs, block.options, needs, **captured
                )
                backends.append(record.latest.backend)
                if block.q_half in merges:
                    merges[block.q_half].add(outputs)
                else:
                    merges[block.q_half] = Merge(outputs)

        spec = layout.result_specs(inputs, blocks.options, False)[0]
        assert spec is not None
        out = layout.split_heads(inputs.q.new_empty(spec.shape), inputs, blocks.options.q_format)
        out = out.detach()  # no longer a view
        early, late = merges.pop(0).finish(), merges.pop(1).finish()
        half(out, 0).copy_(early.out)
        half(out, 1).copy_(late.out)
        ctx.call, ctx.backends = call, backends
        ctx.save_for_backward(
            out, early.lse, early.lse_residual, late.lse, late.lse_residual, *tensors
        )
        if early.row_max is None or late.row_max is None:
            return out, None
        row_max = early.row_max.maximum(late.row_max)
        largest = route.group.maximum(max_logit(row_max, row_max.dtype)).to(out.dtype)
        ctx.mark_non_differentiable(largest)
        return out, largest

    @staticmethod
    def backward(ctx: Any, dout: Tensor, _: Tensor | None) -> Any:
        if torch.is_grad_enabled():
            raise ValueError(
                "create_graph is set; expected False, as attention has no second derivative "
                "under cp_comm_type 'p2p', 'all_gather' or 'a2a+p2p'"
            )
        blocks, route, _, needs = ctx.call
        _, needs_bias_grad = needs
        out, early_lse, early_residual, late_lse, late_residual, *tensors = ctx.saved_tensors
        statistics = (early_lse, early_residual), (late_lse, late_residual)
        inputs, captured = nest(tensors), layout.keyword_operands(tensors)
        dq, dbias = wide_zeros(inputs.q), wide_zeros(inputs.bias) if needs_bias_grad else None
        shared: dict[str, Tensor] = {}  # the gradients of what every block reads whole
        backends = iter(ctx.backends)

        def steps() -> Iterator[tuple[int, Shares]]:
            for source, shard in route.shards(shard_of(inputs)):
                shares = []
                for block in blocks.against(inputs, source, shard):
                    lse, residual = statistics[block.q_half]
                    whole = Outputs(half(out, block.q_half), lse, residual)
                    upstream, backend = half(dout, block.q_half), next(backends)
                    found = views.backward(
                        block.inputs, block.options, whole, upstream, backend, needs, **captured
                    )
                    half(dq, block.q_half).add_(found.q)
                    shares.append((block.kv_half, found.k, found.v))
                    if dbias is not None:
                        blocks.scores_of(dbias, block.q_half, block.kv_chunk).add_(found.bias)
                    for name in ("sink", *captured):
                        if (term := getattr(found, name)) is not None:
                            shared[name] = (
                                shared[name] if name in shared else wide_zeros(term)
                            ).add_(term)
                yield source, shares

        # Autograd rounds each of these to its input's dtype.
        dk, dv = route.sums(steps(), inputs.k, inputs.v)
        return None, *Operands(q=dq, k=dk, v=dv, bias=dbias, **shared)
