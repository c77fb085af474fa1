"""What is done to the operands before each run: conversions, and supplying those not given."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from te_attn._core.operands import PLACES, TABLE, Operands
from te_attn._core.options import Options
from te_attn._torch.arguments.call import Checked
from te_attn._torch.backends.flash import pack_mask
from te_attn._torch.op.layout import canonical, dtype_for

Step = tuple[int, Callable[[Any], Any], int]  # sets one operand to a function of one operand


def take(steps: Sequence[Step], operands: Sequence[Any]) -> list[Any]:
    tensors = list(operands)
    for target, function, source in steps:
        tensors[target] = function(tensors[source])
    return tensors


def convert(checked: Checked) -> tuple[Operands, list[Step]]:
    """The operands as the table describes them, and the steps that made them so."""
    changes = [(PLACES[name], change, PLACES[name]) for name, change in checked.changes]
    operands = Operands(*take(changes, checked.operands))
    steps: list[Step] = []
    for place, (operand, tensor) in enumerate(zip(TABLE.values(), operands, strict=True)):
        if tensor is None:
            continue
        dtype, device = dtype_for(operand, tensor, operands.q), operands.q.device
        is_strided = operand.contiguous and not tensor.is_contiguous()
        if tensor.dtype != dtype or tensor.device != device or is_strided:
            # Lengths or padding given for both sides stay one tensor, which backends make use of.
            same = [done for done, _, _ in steps if operands[done] is tensor]
            function = partial(_convert, dtype, device, operand.contiguous)
            steps.append((place, function, same[0] if same and not operand.gradient else place))
    return Operands(*take(steps, operands)), changes + steps


def _convert(dtype: torch.dtype, device: torch.device, contiguous: bool, tensor: Tensor) -> Tensor:
    if dtype == torch.int32 and tensor.dtype == torch.int64:
        tensor = tensor.clamp(-(1 << 31), (1 << 31) - 1)  # a value that wrapped could look right
    tensor = tensor.to(device, dtype)
    return tensor.contiguous() if contiguous else tensor


def supplies(operands: Operands, options: Options, is_eager: bool, needs_grad: bool) -> list[Step]:
    """The steps that add a seed, slopes and a packed mask. The traced op makes the last two."""
    steps: list[Step] = []
    if options.dropout and operands.seed is None:
        steps.append((PLACES["seed"], draw_seed, PLACES["q"]))
    if is_eager and (slopes := with_slopes(operands, options).slopes) is not operands.slopes:
        steps.append((PLACES["slopes"], lambda _: slopes, PLACES["q"]))
    # Once for both passes, and for any backend: a checkpoint's rerun must save the same.
    lacks_bits = operands.mask is not None and operands.packed_mask is None
    if is_eager and needs_grad and lacks_bits and operands.q.element_size() == 2:
        steps.append((PLACES["packed_mask"], pack_mask, PLACES["mask"]))
    return steps


def draw_seed(like: Tensor) -> Tensor:
    """From torch's generator and on the device, so checkpoints and CUDA graphs treat it right."""
    return torch.randint(1 << 62, (2,), device=like.device)


def default_slopes(heads: int) -> list[float]:
    """The slopes of Press et al., "Train Short, Test Long" (2021), for a model's heads."""
    power = 1 << (heads.bit_length() - 1)
    regular = [2 ** (-8 * (head + 1) / power) for head in range(power)]
    return regular + [2 ** (-4 * (2 * head + 1) / power) for head in range(heads - power)]


def new_slopes(device: torch.device, total_heads: int, first: int, heads: int) -> Tensor:
    slopes = default_slopes(total_heads)[first : first + heads]
    return torch.tensor([slopes], dtype=torch.float32, device=device)


# These are never evicted, because a captured CUDA graph may point to one.
_kept_slopes = cache(torch.inference_mode(False)(new_slopes))
_pinned_slopes = cache(lambda *share: _kept_slopes(torch.device("cpu"), *share).pin_memory())


def copied_slopes(device: torch.device, *share: int) -> Tensor:
    """Keeps nothing on a GPU, where the op's memory may belong to a CUDA graph's pool."""
    if device.type != "cuda":
        return _kept_slopes(device, *share)
    return _pinned_slopes(*share).to(device, non_blocking=True)


def with_slopes(operands: Operands, options: Options, make: Any = _kept_slopes) -> Operands:
    """With the default slopes, if ALiBi is asked for and none are given."""
    if options.bias_type != "alibi" or operands.slopes is not None:
        return operands
    heads = canonical(operands, options).q.shape[2]
    first = options.head_offset if options.total_heads else 0
    slopes = make(operands.q.device, options.total_heads or heads, first, heads)
    return operands._replace(slopes=slopes)
