"""The op on canonical views, for context parallelism, which cuts them into blocks."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from te_attn._core.operands import DIFFERENTIABLE, Inputs, Operands, Outputs, Results
from te_attn._core.options import Options
from te_attn._core.selection.selector import Selection
from te_attn._torch.op import layout
from te_attn._torch.op.cache import are_plain
from te_attn._torch.op.planning import Needs, plan_backward, plan_forward
from te_attn._torch.op.steps import with_slopes


def forward(
    inputs: Inputs, options: Options, needs: Needs, **captured: Tensor
) -> tuple[Outputs, Selection]:
    """The forward alone, outside autograd. Dropout needs `inputs.seed`."""
    operands = _operands(inputs, options, captured)
    plan = plan_forward(operands, options, needs, wants_lse=True)
    out, *statistics, _ = plan.run(operands)
    return Outputs(layout.split_heads(out, inputs, options.q_format), *statistics), plan.selection


def backward(
    inputs: Inputs,
    options: Options,
    outputs: Outputs,
    dout: Tensor,
    backend: str,
    needs: Needs,
    **captured: Tensor,
) -> Operands:
    """Each operand's gradient. `outputs` may be those of a problem of which these keys are part."""
    out, dout = (layout.merge_heads(_readable(x), options.q_format) for x in (outputs.out, dout))
    results = Results(out, outputs.lse, outputs.lse_residual)
    given = _operands(inputs, options, captured), results, dout, None
    stored = plan_backward(given, options, needs[1], backend).run(*given)
    dq, dk, dv, *_ = layout.canonical_gradients(stored, options)[0]
    return Operands(**dict(zip(DIFFERENTIABLE, stored, strict=True)))._replace(q=dq, k=dk, v=dv)


def _operands(inputs: Inputs, options: Options, captured: dict[str, Tensor]) -> Operands:
    operands = layout.as_operands(inputs, options, **captured)
    return with_slopes(Operands(*map(_readable, operands)), options)


def _readable(tensor: Any) -> Any:
    return tensor if tensor is None or are_plain((tensor,)) else tensor.clone()
