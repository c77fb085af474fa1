"""The attention op, for callers whose arguments are already checked.

The functions here take and give canonical views, as te_attn/_backends/base.py describes them.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from te_attn._backends.base import Gradients, Inputs, Outputs
from te_attn._ops import layout
from te_attn._ops.describe import describe_problem
from te_attn._ops.dispatch import attend_stored
from te_attn._ops.eager import are_plain
from te_attn._ops.execute import backward_backend, run_backward, run_forward
from te_attn._ops.layout import canonical, merge_heads
from te_attn._ops.result import Result, max_logit
from te_attn._ops.shortcut import attend_given
from te_attn._ops.supplies import default_slopes, draw_seed, with_slopes
from te_attn._options import Options
from te_attn._selection import Selection
from te_attn._selection.record import Record

__all__ = [
    "Options",
    "Result",
    "attend",
    "attend_given",
    "attend_stored",
    "backward",
    "canonical",
    "default_slopes",
    "describe_problem",
    "draw_seed",
    "forward",
    "max_logit",
    "merge_heads",
    "with_slopes",
]


def attend(inputs: Inputs, options: Options, record: Record | None = None) -> Result:
    """Differentiable attention. It draws the seed unless one is given."""
    out, lse, largest = attend_stored(*_as_stored(inputs, options), record)
    return layout.split_heads(out, inputs, options.q_format), lse, largest


def forward(
    inputs: Inputs, options: Options, needs_grad: bool = False, needs_bias_grad: bool = False
) -> tuple[Outputs, Selection]:
    """The forward alone, outside autograd. Dropout needs `inputs.seed`."""
    inputs = layout.unflatten(_readable(*layout.flatten(inputs)))
    _, outputs = layout.allocate_outputs(inputs, options, needs_grad)
    return outputs, run_forward(inputs, options, outputs, needs_grad, needs_bias_grad)[0]


def backward(
    inputs: Inputs,
    options: Options,
    outputs: Outputs,
    dout: Tensor,
    dlse: Tensor | None,
    backend: str,
    needs_bias_grad: bool = False,
) -> Gradients:
    """The backward alone. `outputs` may be those of a problem of which these keys are a part."""
    dout, dlse, *tensors = _readable(dout, dlse, *layout.flatten(inputs))
    inputs = layout.unflatten(tensors)
    problem = describe_problem(inputs, options, True, needs_bias_grad)
    _, gradients = layout.allocate_gradients(*_as_stored(inputs, options), needs_bias_grad)
    backend = backward_backend(backend, problem, inputs.q.device)
    run_backward(backend, problem, inputs, options, outputs, dout, dlse, gradients)
    return gradients


def _readable(*tensors: Any) -> list[Any]:
    return [tensor if are_plain((tensor,)) else tensor.clone() for tensor in tensors]


def _as_stored(inputs: Inputs, options: Options) -> tuple[Inputs, Options]:
    stored = inputs._replace(
        q=layout.as_stored(inputs.q, options.q_format),
        k=layout.as_stored(inputs.k, options.kv_format),
        v=layout.as_stored(inputs.v, options.kv_format),
    )
    return stored, options._replace(packing="") if options.packing else options
