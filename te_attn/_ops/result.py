"""What the op returns."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from te_attn._options import Options


class Result(NamedTuple):
    out: Tensor
    lse: Tensor  # [batch, heads, seq], or [1, heads, tokens]; differentiable under `return_lse`
    max_logit: Tensor | None  # [heads]


def result_of(out: Tensor, lse: Tensor, row_max: Any, options: Options) -> Result:
    return Result(out, lse, max_logit(row_max, out.dtype) if options.return_max_logit else None)


def max_logit(row_max: Tensor, dtype: torch.dtype) -> Tensor:
    """The largest of each head's row maxima."""
    if row_max.numel() == 0:
        return row_max.new_full((row_max.shape[1],), -math.inf, dtype=dtype)
    return row_max.amax((0, 2)).to(dtype)
