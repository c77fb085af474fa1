"""The kernels' dropout pattern. It is an op, so that torch.func can pass it a wrapped seed."""

from typing import Any

import torch
from torch import Tensor

from te_attn._core.extension import native, part
from te_attn._core.operands import Inputs, Outputs
from te_attn._core.problem import Problem
from te_attn._torch.backends.unfused.passes import measure_spans
from te_attn._torch.devices import current_stream


def _kept(seed: Tensor, shape: Any, dropout: float, head_offset: int, batch_offset: int) -> Tensor:
    """With equal scores, a probability is 0 only where it is dropped."""
    scores, probs = (seed.new_zeros(shape, dtype=torch.float32) for _ in range(2))
    if not scores.numel():
        return probs != 0
    fields = dict(zip(("batch", "heads", "seq_q", "seq_kv"), shape, strict=True))
    fields.update(dropout=dropout, head_offset=head_offset, batch_offset=batch_offset)
    problem = Problem(dtype="float32", kv_heads=1, head_qk=1, head_v=1, **fields)
    lse = scores.new_empty(shape[:3])
    inputs, outputs = Inputs(scores, scores, scores, seed=seed), Outputs(probs, lse)
    with torch.cuda.device_of(seed):
        where = measure_spans(problem, inputs), None, (0, 0, 0)
        step = part("unfused").Step(native(problem), inputs, outputs, *where, scores, probs)
        step.run(current_stream(seed), torch.get_num_threads())
    return probs != 0


def _kept_of_each(_: Any, axes: Any, seeds: Tensor, *rest: Any) -> tuple[Tensor, int]:
    return torch.stack([kept_scores(seed, *rest) for seed in seeds.unbind(axes[0])]), 0


_NAME = "te_attn::kept_scores"  # bool [batch, heads, seq_q, seq_kv]
torch.library.define(_NAME, "(Tensor seed, SymInt[] shape, float p, int head, int batch) -> Tensor")
torch.library.impl(_NAME, "CompositeExplicitAutograd", _kept)
torch.library.register_fake(_NAME, lambda seed, shape, *_: seed.new_empty(shape, dtype=torch.bool))
torch.library.register_vmap(_NAME, _kept_of_each)
kept_scores = torch.ops.te_attn.kept_scores
