"""Tensor indexing that also works on e4m3."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def indexed(tensor: Tensor, index: Any) -> Tensor:
    """`tensor[index]`. e4m3 is read as bytes, since torch 2.9 cannot index it on the CPU."""
    if tensor.dtype == torch.float8_e4m3fn:
        return tensor.view(torch.uint8)[index].view(tensor.dtype)
    return tensor[index]
