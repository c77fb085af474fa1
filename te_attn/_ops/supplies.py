"""The tensors that a call needs and its caller need not give: the seed and the ALiBi slopes."""

from __future__ import annotations

from functools import cache

import torch
from torch import Tensor

from te_attn._backends.base import Inputs
from te_attn._options import Options


def draw_seed(device: torch.device) -> Tensor:
    """From torch's generator and on the device, so checkpoints and CUDA graphs treat it right."""
    return torch.randint(1 << 62, (2,), device=device)


def default_slopes(heads: int) -> list[float]:
    """The slopes of Press et al., "Train Short, Test Long" (2021), for a model's heads."""
    power = 1 << (heads.bit_length() - 1)
    regular = [2 ** (-8 * (head + 1) / power) for head in range(power)]
    return regular + [2 ** (-4 * (2 * head + 1) / power) for head in range(heads - power)]


def with_slopes(inputs: Inputs, options: Options, cached: bool = True) -> Inputs:
    """Canonical inputs, with the default slopes if ALiBi is asked for and none are given."""
    if options.bias_type != "alibi" or inputs.slopes is not None:
        return inputs
    make = _cached_slopes if cached else _slopes
    return inputs._replace(slopes=make(inputs.q.device, *_share(inputs, options)))


def with_own_slopes(inputs: Inputs, options: Options) -> Inputs:
    """As `with_slopes`, but nothing is kept on a GPU, whose memory may be a CUDA graph's pool."""
    if options.bias_type != "alibi" or inputs.slopes is not None or not inputs.q.is_cuda:
        return inputs
    pinned = _pinned_slopes(*_share(inputs, options))
    return inputs._replace(slopes=pinned.to(inputs.q.device, non_blocking=True))


def _share(inputs: Inputs, options: Options) -> tuple[int, int, int]:
    heads = inputs.q.shape[2]
    return options.total_heads or heads, options.head_offset if options.total_heads else 0, heads


def _slopes(device: torch.device, total_heads: int, first: int, heads: int) -> Tensor:
    slopes = default_slopes(total_heads)[first : first + heads]
    return torch.tensor([slopes], dtype=torch.float32, device=device)


# These are never evicted, because a captured CUDA graph may point to one.
_cached_slopes = cache(_slopes)


@cache
def _pinned_slopes(total_heads: int, first: int, heads: int) -> Tensor:
    return _slopes(torch.device("cpu"), total_heads, first, heads).pin_memory()
