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
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from te_attn._core.capabilities import Capabilities
from te_attn._core.operands import Gradients, Inputs, Outputs, Results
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


@dataclass
class LaunchOnViews:
    """Runs a `Backend` on tensors as the caller stores them, as `_C.Launch` runs flash."""

    backend: Backend
    problem: Problem
    options: Options
    device: torch.device
    always_takes_residual: bool = False

    def forward(self, operands: Any, results: Any) -> None:
        inputs, outputs, keywords = self._views(operands, results)
        if outputs.lse_residual is None and (unknown := Results(*results).lse_residual) is not None:
            unknown.zero_()  # another backend may run the backward
        self.backend.forward(self.problem, inputs, outputs, **keywords)

    def backward(self, operands: Any, results: Any, dout: Any, dlse: Any, gradients: Any) -> None:
        inputs, outputs, keywords = self._views(operands, results)
        dout = layout.split_heads(dout, inputs, self.options.q_format)
        views, others = layout.canonical_gradients(gradients, self.options)
        self.backend.backward(
            self.problem, inputs, outputs, dout, dlse, views, **keywords, **others
        )

    def _views(self, operands: Any, results: Any) -> tuple[Inputs, Outputs, dict[str, Tensor]]:
        out, lse, residual, row_max, out_residual = results
        inputs, q_format = layout.canonical(operands, self.options), self.options.q_format
        keywords = layout.keyword_operands(operands)
        if out_residual is not None:
            keywords["out_residual"] = layout.split_heads(out_residual, inputs, q_format)
        if not self.always_takes_residual and inputs.bias is None:
            residual = None
        out = layout.split_heads(out, inputs, q_format)
        return inputs, Outputs(out, lse, residual, row_max), keywords
