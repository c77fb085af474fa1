"""The forward and backward passes, a block of scores at a time."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from te_attn._core.extension import native, part
from te_attn._core.operands import Gradients, Inputs, Outputs
from te_attn._core.problem import Problem
from te_attn._torch.backends.unfused.score_function import AfterScoreFunction, ScoreBlocks
from te_attn._torch.backends.unfused.tiling import Group, Tiling, add_rows
from te_attn._torch.devices import current_stream
from te_attn._torch.internals import constant_when_compiled

# Whether this torch can multiply half-precision matrices into a float32 result.
_WIDE_PRODUCTS = "dtype" in torch.ops.aten.bmm.overloads()


class Pass:
    """What the two directions share."""

    def __init__(
        self, problem: Problem, inputs: Inputs, outputs: Outputs, others: Mapping[str, Tensor]
    ) -> None:
        """`others` are the tensors that a backend gets by keyword."""
        self.problem, self.inputs, self.outputs = problem, inputs, outputs
        self.others, self.out_residual = others, others.get("out_residual")
        q = inputs.q
        self.real = outputs.lse.dtype  # of scores and sums; `operand` is that of a product's inputs
        rounds_operands = q.is_cuda and _WIDE_PRODUCTS and not problem.precise
        self.operand = outputs.out.dtype if rounds_operands else self.real
        # TF32 is a global setting, so it is not switched off: products are taken in float64.
        self.widens = self.operand == torch.float32 and rounds_float32_products(q.is_cuda)
        self.stream = current_stream(q)
        self.spans = measure_spans(problem, inputs)
        self.tiling = Tiling(problem, inputs, self.spans)
        self.native, self.score_blocks = native(problem), None
        if problem.score_function:
            self.native = part("Problem")(AfterScoreFunction(problem))
            self.score_blocks = ScoreBlocks(problem, self.spans, others)

    def product(self, left: Tensor, right: Tensor) -> Tensor:
        """Of two [tiles, heads, m, n] tensors, in the statistics' dtype."""
        wide: dict[str, Any] = {} if self.operand == self.real else {"out_dtype": self.real}
        if left.numel() == 0 or right.numel() == 0:
            return left.new_zeros((*left.shape[:3], right.shape[3]), dtype=self.real)
        if self.widens:
            left, right = left.double(), right.double()
        products = torch.bmm(left.flatten(0, 1), right.flatten(0, 1), **wide)
        return products.to(self.real).unflatten(0, left.shape[:2])

    def by_kv_head(self, tensor: Tensor) -> Tensor:
        """Stacks the rows of the query heads that share keys, so that keys are never repeated."""
        return _with_heads(tensor, self.problem.kv_heads)

    def by_head(self, tensor: Tensor) -> Tensor:
        return _with_heads(tensor, self.problem.heads)

    def descaled(self, products: Tensor, group: Group, *names: str) -> Tensor:
        """In place. `products` is [tiles, key heads, m, n]."""
        for name in names:
            if (descale := self.others.get(name)) is not None:
                by_tile = descale if len(descale) == 1 else descale[group.sequences]
                products *= by_tile[..., None, None]
        return products

    def softmax_step(
        self, group: Group, rows: range, keys: range, q: Tensor, k: Tensor
    ) -> tuple[Any, Tensor]:
        """The compiled step over q.k, ready to run, and the probabilities that it will fill."""
        scores = self.by_head(self.descaled(self.product(q, k.mT), group, "q_descale", "k_descale"))
        if self.score_blocks:
            scores = self.score_blocks.apply(scores, group, rows, keys)
        probs = torch.empty_like(scores, dtype=self.operand)
        if isinstance(group.sequences, slice):
            placement, origin = None, (group.sequences.start, rows.start, keys.start)
        else:
            assert group.first_rows is not None
            placement = torch.stack((group.sequences, group.first_rows), dim=1).int()
            origin = (0, 0, keys.start)
        call = self.native, self.inputs, self.outputs, self.spans
        return part("unfused").Step(*call, placement, origin, scores, probs), probs


class Forward(Pass):
    def run(self) -> None:
        inputs, outputs, tiling = self.inputs, self.outputs, self.tiling
        outputs.lse.fill_(-math.inf)
        if outputs.row_max is not None:
            outputs.row_max.fill_(-math.inf)
        if outputs.lse_residual is not None:
            outputs.lse_residual.zero_()
        out = outputs.out
        if self.out_residual is not None:
            out = torch.empty_like(out, dtype=self.real)
        out = tiling.q.collector(out, out.dtype)
        for group in tiling.groups():
            all_keys = tiling.pick_keys(group)
            k, v = all_keys.take(inputs.k, self.operand), all_keys.take(inputs.v, self.operand)
            for rows, keys in group.steps:
                queries = tiling.q.pick(group.sequences, rows, group.first_rows)
                q = self.by_kv_head(queries.take(inputs.q, self.operand))
                step, probs = self.softmax_step(group, rows, keys, q, _cut(k, keys))
                step.run(self.stream, torch.get_num_threads())
                values = self.product(self.by_kv_head(probs), _cut(v, keys))
                queries.put(out, self.by_head(self.descaled(values, group, "v_descale")))
        outputs.out.copy_(out)
        if self.out_residual is not None:
            self.out_residual.copy_(out.sub_(outputs.out))


class Backward(Pass):
    def run(self, dout: Tensor, dlse: Tensor | None, gradients: Gradients) -> None:
        self.dout, self.dlse = dout, dlse
        self.dq = self.tiling.q.collector(gradients.dq, gradients.dq.dtype)
        self.dk = self.tiling.kv.collector(gradients.dk, self.real)
        self.dv = self.tiling.kv.collector(gradients.dv, self.real)
        self.dsink = None if gradients.dsink is None else gradients.dsink.zero_()
        self.dbias = None
        if gradients.dbias is not None:
            self.dbias = torch.zeros_like(gradients.dbias, dtype=self.real)
        if not self.tiling.kv.gathers:
            self.dk[:, self.tiling.seq_kv :].zero_()
            self.dv[:, self.tiling.seq_kv :].zero_()
        for group in self.tiling.groups():
            self._run_group(group)
        gradients.dq.copy_(self.dq)
        gradients.dk.copy_(self.dk)
        gradients.dv.copy_(self.dv)
        if self.score_blocks:
            self.score_blocks.finish()
        if self.dbias is not None:
            gradients.dbias.copy_(self.dbias.mul_(self.problem.bias_scale))

    def _run_group(self, group: Group) -> None:
        all_keys = self.tiling.pick_keys(group)
        k, v = (all_keys.take(tensor, self.operand) for tensor in (self.inputs.k, self.inputs.v))
        dk, dv = torch.zeros_like(k, dtype=self.real), torch.zeros_like(v, dtype=self.real)
        for rows, keys in group.steps:
            self._run_block(group, rows, keys, *(_cut(tensor, keys) for tensor in (k, v, dk, dv)))
        all_keys.put(self.dk, dk, self.problem.deterministic)
        all_keys.put(self.dv, dv, self.problem.deterministic)

    def _run_block(
        self, group: Group, rows: range, keys: range, k: Tensor, v: Tensor, dk: Tensor, dv: Tensor
    ) -> None:
        queries = self.tiling.q.pick(group.sequences, rows, group.first_rows)
        q = self.by_kv_head(queries.take(self.inputs.q, self.operand))
        dout = self.by_kv_head(queries.take(self.dout, self.operand))
        out = queries.take(self.outputs.out, self.real)
        if self.out_residual is not None:
            out = out + queries.take(self.out_residual, self.real)
        delta = (self.by_head(dout) * out).sum(-1)
        dprobs = self.by_head(self.product(dout, v.mT))
        step, probs = self.softmax_step(group, rows, keys, q, k)
        dscores = self.by_kv_head(torch.empty_like(probs))
        step.make_backward(self.dlse, dprobs, dscores, delta)
        step.run(self.stream, torch.get_num_threads())
        if self.score_blocks:
            self.by_head(dscores).copy_(self.score_blocks.pull_back(dprobs))

        queries.put(self.dq, self.by_head(self.product(dscores, k)))
        dk += self.product(dscores.mT, q)
        dv += self.product(self.by_kv_head(probs).mT, dout)
        if self.dsink is not None:
            self.dsink += delta.sum((0, 2))
        if self.dbias is not None and keys:
            _add_to_bias(self.dbias, dprobs, group, rows, keys, self.problem.deterministic)


def measure_spans(problem: Problem, inputs: Inputs) -> Tensor:
    """int32 [batch, 2, 4]: the start, first row, end and position of each sequence's two sides."""
    spans = inputs.q.new_zeros((problem.batch, 2, 4), dtype=torch.int32)
    if problem.batch:
        part("unfused").measure(native(problem), inputs, spans, current_stream(spans))
    return spans


@constant_when_compiled
def rounds_float32_products(on_gpu: bool) -> bool:
    """Whether torch is set to multiply float32 matrices in TF32 or bfloat16."""
    library: Any = torch.backends.cuda if on_gpu else torch.backends.mkldnn
    return library.matmul.fp32_precision in ("tf32", "bf16")


def _add_to_bias(
    dbias: Tensor, block: Tensor, group: Group, rows: range, keys: range, in_order: bool
) -> None:
    entries, heads, bias_rows, bias_keys = dbias.shape
    if bias_keys > 1:
        dbias = dbias[..., keys.start : keys.stop]
    if isinstance(group.sequences, slice):
        dbias = dbias[group.sequences] if entries > 1 else dbias
        dbias = dbias[:, :, rows.start : rows.stop] if bias_rows > 1 else dbias
        dbias += block.sum_to_size(dbias.shape)
        return
    assert group.first_rows is not None
    block = block.sum_to_size(len(block), heads, len(rows) if bias_rows > 1 else 1, dbias.shape[3])
    row = group.first_rows[:, None] + torch.arange(block.shape[2], device=block.device)
    entry = group.sequences[:, None] % entries
    # An entry's heads lie between its rows in memory, so each head has its own index.
    head = torch.arange(heads, device=block.device)[:, None]
    index = (entry[:, None] * heads + head) * bias_rows + row[:, None] % bias_rows
    add_rows(dbias.view(-1, dbias.shape[3]), index.flatten(), block.flatten(0, 2), in_order)


def _with_heads(tensor: Tensor, heads: int) -> Tensor:
    tiles, old_heads, rows, columns = tensor.shape
    return tensor.view(tiles, heads, old_heads * rows // heads, columns)


def _cut(tensor: Tensor, keys: range) -> Tensor:
    return tensor[:, :, keys.start : keys.stop]
