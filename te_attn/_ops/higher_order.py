"""Derivatives beyond the first backward. Only the unfused backend has them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from te_attn._backends.base import Inputs
from te_attn._backends.unfused.composite import composite_attention
from te_attn._ops import layout
from te_attn._ops.describe import describe_problem, with_tight_bounds
from te_attn._ops.supplies import with_slopes
from te_attn._options import Options
from te_attn._selection import Selection, choose, current_settings
from te_attn._selection.record import Record


def may_be_transformed() -> bool:
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_transformed(stored: Inputs) -> bool:
    """Whether torch.func or forward-mode differentiation is acting on this call."""
    if torch._C._are_functorch_transforms_active():
        return True
    return forward_ad._current_level >= 0 and any(
        forward_ad.unpack_dual(tensor).tangent is not None
        for tensor in layout.flatten(stored)
        if tensor is not None
    )


def attend_transformed(
    stored: Inputs, options: Options, record: Record | None
) -> tuple[Tensor, Tensor, Tensor]:
    if not torch.compiler.is_compiling() and not stored.q.is_meta:
        selection = _choose_unfused(stored, options)
        if record is not None:
            record.latest = selection
    return _composite(stored, options)


def differentiate_backward(
    stored: Inputs,
    options: Options,
    backend: str,
    dout: Tensor,
    dlse: Tensor | None,
    cotangents: Sequence[Tensor],
) -> list[Tensor | None]:
    """The gradients of q, k, v, bias, sink, dout and dlse, given those of the first five's."""
    _choose_unfused(stored, options)
    if options.dropout and backend not in ("flash", "unfused"):
        raise RuntimeError(
            f"te_attn cannot differentiate the {backend} backend's dropout twice; "
            "run the forward under te_attn.use_backend('unfused')"
        )
    tensors = layout.flatten(stored)

    def forward(leaves: dict[int, Tensor]) -> tuple[Tensor, Tensor]:
        changed = layout.unflatten([leaves.get(at, tensor) for at, tensor in enumerate(tensors)])
        return _composite(changed, options)[:2]

    def backward(leaves: dict[int, Tensor], dout: Tensor, dlse: Tensor) -> Any:
        return torch.func.vjp(forward, leaves)[1]((dout, dlse))[0]

    leaves = {at: tensor for at, tensor in enumerate(tensors[:5]) if tensor is not None}
    given_dlse = _zero_dlse(stored, options) if dlse is None else dlse
    first, pull_back = torch.func.vjp(backward, leaves, dout, given_dlse)[:2]
    # A gradient that nobody asked for was returned empty.
    weights = {
        at: cotangents[at] if cotangents[at].shape == like.shape else torch.zeros_like(like)
        for at, like in first.items()
    }
    dleaves, ddout, ddlse = pull_back(weights)
    return [*(dleaves.get(at) for at in range(5)), ddout, None if dlse is None else ddlse]


def _zero_dlse(stored: Inputs, options: Options) -> Tensor:
    q = layout.canonical(stored, options).q
    return torch.zeros_like(q[..., 0].mT, dtype=layout.statistics_dtype(q.dtype))


def _composite(stored: Inputs, options: Options) -> tuple[Tensor, Tensor, Tensor]:
    inputs = with_slopes(layout.canonical(stored, options), options, cached=False)
    out, lse, row_max = composite_attention(inputs, with_tight_bounds(inputs, options))
    return layout.merge_heads(out, options.q_format).contiguous(), lse, row_max


def _choose_unfused(stored: Inputs, options: Options) -> Selection:
    """Raises if the caller has ruled it out."""
    problem = describe_problem(layout.canonical(stored, options), options, True)
    problem = replace(problem, higher_order=True)
    return choose(problem, stored.q.device, current_settings(options.backend))
