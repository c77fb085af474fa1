"""What the op returns."""

from __future__ import annotations

import math

import torch
from torch import Tensor

# The output; its log-sum-exp, [batch, heads, seq] or [1, heads, tokens], which is differentiable
# under `return_lse`; and the max logit, [heads], if it is asked for.
Result = tuple[Tensor, Tensor, Tensor | None]


def max_logit(row_max: Tensor, dtype: torch.dtype) -> Tensor:
    """The largest of each head's row maxima."""
    if row_max.numel() == 0:
        return row_max.new_full((row_max.shape[1],), -math.inf, dtype=dtype)
    return row_max.amax((0, 2)).to(dtype)
