"""Joins the results that the same queries get from different keys."""

from __future__ import annotations

import torch
from torch import Tensor

from te_attn import _extension
from te_attn._backends.base import Outputs


class Merge:
    """A running softmax over blocks, in the statistics' dtype.

    The largest log-sum-exp is kept apart from the sum, which a bias of finfo.min would swallow.
    """

    def __init__(self, first: Outputs) -> None:
        self.limits = torch.finfo(first.lse.dtype)
        self.out = first.out.to(first.lse.dtype)
        self.peak = first.lse.clamp(min=self.limits.min)
        self.total = _weight(first, self.peak)
        self.row_max = first.row_max

    def add(self, block: Outputs) -> None:
        peak = self.peak.maximum(block.lse)
        weight = _weight(block, peak)
        self.total = weight.addcmul(self.total, (self.peak - peak).exp_())
        self.peak = peak
        shares = torch.empty_like(self.out[..., 0])  # in the order that the rows have in memory
        torch.div(weight, self.total.clamp(min=self.limits.tiny), out=shares.mT)
        _blend(self.out, block.out, shares)
        if self.row_max is not None and block.row_max is not None:
            self.row_max = self.row_max.maximum(block.row_max)

    def statistics(self) -> tuple[Tensor, Tensor]:
        """The log-sum-exp, and what rounding it lost."""
        log_total = self.total.log()
        lse = self.peak + log_total
        return lse, (self.peak - lse + log_total).masked_fill_(self.total == 0, 0)


def _blend(result: Tensor, block: Tensor, shares: Tensor) -> None:
    """Move each row of `result` by its share towards `block`. All are dense, and laid out alike."""
    is_half = block.is_cuda and block.element_size() == 2
    fits = is_half and block.numel() and block.shape[3] % 4 == 0
    if fits and "unfused" in _extension.describe(block.device).built:
        is_float16, stream = block.dtype == torch.float16, _extension.current_stream(block)
        with torch.cuda.device(block.device):
            _extension.part("unfused").blend(result, block, shares, is_float16, stream)
    else:
        result.lerp_(block.to(result.dtype), shares[..., None])


def _weight(block: Outputs, peak: Tensor) -> Tensor:
    exponent = block.lse - peak
    return (exponent if block.lse_residual is None else exponent + block.lse_residual).exp_()
