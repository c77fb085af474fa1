"""Joins the results that the same queries get from different keys."""

from __future__ import annotations

import torch
from torch import Tensor

from te_attn._core import extension
from te_attn._core.operands import Outputs
from te_attn._torch import devices

_MOST_WAITING = 4  # kMostBlocks in csrc/unfused/blend.h


class Merge:
    """A running softmax over blocks, in the statistics' dtype.

    A few blocks wait to be joined at once, as each pass over the result costs a tenth of a block.
    The largest log-sum-exp is kept apart from the sum, which a bias of finfo.min would swallow.
    """

    def __init__(self, first: Outputs) -> None:
        self.limits = torch.finfo(first.lse.dtype)
        self.out, self.is_blank = torch.empty_like(first.out, dtype=first.lse.dtype), True
        self.peak = torch.full_like(first.lse, self.limits.min)
        self.total = torch.zeros_like(first.lse)
        self.row_max = first.row_max
        self.waiting = [first]

    def add(self, block: Outputs) -> None:
        self.waiting.append(block)
        if len(self.waiting) == _MOST_WAITING:
            self._join_waiting()
        if self.row_max is not None and block.row_max is not None:
            self.row_max = self.row_max.maximum(block.row_max)

    def finish(self) -> Outputs:
        if self.waiting:
            self._join_waiting()
        log_total = self.total.log()
        lse = self.peak + log_total
        residual = (self.peak - lse + log_total).masked_fill_(self.total == 0, 0)
        return Outputs(self.out, lse, residual, self.row_max)

    def _join_waiting(self) -> None:
        blocks, self.waiting = self.waiting, []
        weights = torch.stack([self.peak, *(block.lse for block in blocks)])
        self.peak = weights.amax(0)
        weights -= self.peak
        for weight, block in zip(weights[1:], blocks, strict=True):
            if block.lse_residual is not None:
                weight += block.lse_residual
        weights.exp_()[0].mul_(self.total)
        self.total = weights.sum(0)

        rows = torch.empty_like(self.out[..., 0])  # in the order that they have in memory
        shares = rows.new_empty_strided((len(weights), *rows.shape), (rows.numel(), *rows.stride()))
        torch.div(weights, self.total.clamp(min=self.limits.tiny), out=shares.mT)
        _blend(self.out, self.is_blank, [block.out for block in blocks], shares)
        self.is_blank = False


def _blend(result: Tensor, is_blank: bool, blocks: list[Tensor], shares: Tensor) -> None:
    """Sum `result` and the blocks by their shares of each row. All are dense and laid out alike."""
    is_half = result.is_cuda and blocks[0].element_size() == 2
    fits = is_half and result.numel() and result.shape[3] % 4 == 0
    if fits and "unfused" in devices.describe(result.device).built:
        is_float16, stream = blocks[0].dtype == torch.float16, devices.current_stream(result)
        with torch.cuda.device(result.device):
            extension.part("unfused").blend(result, is_blank, blocks, shares, is_float16, stream)
        return
    if is_blank:
        result.zero_()
    result *= shares[0, ..., None]
    for block, share in zip(blocks, shares[1:], strict=True):
        result.addcmul_(block, share[..., None])
