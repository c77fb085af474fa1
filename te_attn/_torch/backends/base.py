"""The contract between the attention op and a backend.

For query i and key j of one sequence, counted from the start of its storage:

    distance = (j + kv.offsets) - (i + q.offsets) - (kv_end - q_end if bottom_right else 0)
    visible  = both are real, -left <= distance <= right, and not mask[i, j]
    score    = softcap(scale * q.k) + bias_scale * bias[i, j] - slope * |distance|
    lse      = log(exp(sink) + sum of exp(score) over visible keys)
    out      = sum of dropout(exp(score - lse)) * v over visible keys

`q_end` and `kv_end` are one past the last real row. A query that is not real, or sees no key,
gives zeros and passes no gradient to q, k or v. What padding holds never reaches a result.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from te_attn._core.capabilities import Capabilities
from te_attn._core.operands import Gradients, Inputs, Outputs
from te_attn._core.options import Options
from te_attn._core.problem import Problem
from te_attn._torch.op import layout


class Backend(Capabilities, ABC):
    """One way to compute attention, on views of torch's tensors. It is right or it refuses."""

    @abstractmethod
    def forward(self, problem: Problem, inputs: Inputs, outputs: Outputs) -> None:
        """Fill `outputs`. The inputs' device is current, and no size is 0."""

    @abstractmethod
    def backward(
        self,
        problem: Problem,
        inputs: Inputs,
        outputs: Outputs,
        dout: Tensor,
        dlse: Tensor | None,
        gradients: Gradients,
    ) -> None:
        """Fill `gradients`.

        `outputs` may be those of a larger problem of which these keys are a part, with no
        residual. `dout` is shaped as `out` with any strides; `dlse` is contiguous.
        """


class LaunchOnViews:
    """Runs a `Backend` on tensors as the caller stores them, as `_C.Launch` runs flash."""

    def __init__(
        self,
        backend: Backend,
        problem: Problem,
        options: Options,
        device: torch.device,
        always_takes_residual: bool = False,
    ) -> None:
        self.backend, self.problem, self.options = backend, problem, options
        self.takes_residual = always_takes_residual or problem.has_bias_tensor

    def forward(self, operands: Sequence[Any], results: Sequence[Any]) -> None:
        residual = Outputs._make(results).lse_residual
        if residual is not None and not self.takes_residual:
            residual.zero_()  # another backend may run the backward
        inputs, outputs = self._views(operands, results)
        self.backend.forward(self.problem, inputs, outputs, **layout.keyword_operands(operands))

    def backward(
        self,
        operands: Sequence[Any],
        results: Sequence[Any],
        dout: Tensor,
        dlse: Tensor | None,
        gradients: Sequence[Any],
    ) -> None:
        inputs, outputs = self._views(operands, results)
        dout = layout.split_heads(dout, inputs, self.options.q_format)
        views, others = layout.canonical_gradients(gradients, self.options)
        others.update(layout.keyword_operands(operands))
        self.backend.backward(self.problem, inputs, outputs, dout, dlse, views, **others)

    def _views(self, operands: Sequence[Any], results: Sequence[Any]) -> tuple[Inputs, Outputs]:
        inputs = layout.canonical(operands, self.options)
        out, lse, residual, row_max = results
        out = layout.split_heads(out, inputs, self.options.q_format)
        return inputs, Outputs(out, lse, residual if self.takes_residual else None, row_max)
