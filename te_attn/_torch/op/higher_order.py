"""Derivatives beyond the first backward. Only the unfused backend has them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from te_attn._core.operands import DIFFERENTIABLE, Operands
from te_attn._core.options import Options
from te_attn._core.selection.selector import Selection
from te_attn._torch.backends.unfused.composite import composite_attention
from te_attn._torch.internals import in_forward_mode, is_under_torch_func
from te_attn._torch.op import layout
from te_attn._torch.op.describe import describe_problem, with_tight_bounds
from te_attn._torch.op.steps import new_slopes, with_slopes
from te_attn._torch.selection.choices import choose, current_settings
from te_attn._torch.selection.record import Record


def is_transformed(operands: Operands) -> bool:
    """Whether torch.func or forward-mode differentiation is acting on this call."""
    if is_under_torch_func():
        return True
    return in_forward_mode() and any(
        forward_ad.unpack_dual(tensor).tangent is not None
        for tensor in operands
        if tensor is not None
    )


def attend_transformed(operands: Operands, options: Options, _: Any, record: Record | None) -> Any:
    """The output, the lse and the row maxima, as `library.call_op` gives them."""
    if not torch.compiler.is_compiling() and not operands.q.is_meta:
        selection = _choose_unfused(operands, options)
        if record is not None:
            record.latest = selection
    return _composite(operands, options)


def differentiate_backward(
    operands: Operands,
    options: Options,
    backend: str | None,
    dout: Tensor,
    dlse: Tensor | None,
    cotangents: Mapping[str, Tensor],
) -> dict[str, Tensor | None]:
    """The gradients of the operands, dout and dlse, given those of the operands' gradients."""
    _choose_unfused(operands, options)
    if options.dropout and backend not in ("flash", "unfused"):
        raise RuntimeError(
            f"te_attn cannot differentiate the {backend} backend's dropout twice; "
            "run the forward under te_attn.use_backend('unfused')"
        )

    upstream = (dout,) if dlse is None else (dout, dlse)

    def forward(leaves: dict[str, Tensor]) -> tuple[Tensor, ...]:
        return _composite(operands._replace(**leaves), options)[: len(upstream)]

    def backward(leaves: dict[str, Tensor], *upstream: Tensor) -> Any:
        return torch.func.vjp(forward, leaves)[1](upstream)[0]

    leaves = {name: x for name in DIFFERENTIABLE if (x := getattr(operands, name)) is not None}
    first, pull_back = torch.func.vjp(backward, leaves, *upstream)[:2]
    # A gradient that nobody asked for was returned empty.
    weights = {
        name: cotangents[name] if cotangents[name].shape == like.shape else torch.zeros_like(like)
        for name, like in first.items()
    }
    dleaves, *dupstream = pull_back(weights)
    return dleaves | dict(zip(("dout", "dlse"), dupstream, strict=False))


def _composite(operands: Operands, options: Options) -> tuple[Tensor, Tensor, Tensor]:
    inputs = layout.canonical(with_slopes(operands, options, new_slopes), options)
    options, others = with_tight_bounds(inputs, options), layout.keyword_operands(operands)
    out, lse, row_max = composite_attention(inputs, options, **others)
    return layout.merge_heads(out, options.q_format).contiguous(), lse, row_max


def _choose_unfused(operands: Operands, options: Options) -> Selection:
    """Raises if the caller has ruled it out."""
    settings = current_settings(options.backend)
    problem = describe_problem(operands, options, (True, False), settings)
    return choose(replace(problem, higher_order=True), operands.q.device, settings)
