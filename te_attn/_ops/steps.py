"""What is done to the operands before each run: conversions, and supplying those not given."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from te_attn._arguments.call import Checked
from te_attn._backends.flash import pack_mask
from te_attn._operands import PLACES, TABLE, Operands
from te_attn._ops.layout import canonical, dtype_for
from te_attn._options import Options


class Step(NamedTuple):
    """Computes a tensor from one operand, and makes it one or more of them."""

    source: int
    function: Callable[[Any], Any]
    targets: list[int]


def take(steps: Sequence[Step], operands: Sequence[Any]) -> list[Any]:
    tensors = list(operands)
    for source, function, targets in steps:
        result = function(tensors[source])
        for target in targets:
            tensors[target] = result
    return tensors


def extend(operands: Operands, taken: list[Step], more: list[Step]) -> tuple[Operands, list[Step]]:
    """The operands after some more steps, and all the steps so far."""
    return Operands(*take(more, operands)) if more else operands, taken + more


def _step(source: str, function: Callable[[Any], Any], target: str) -> Step:
    return Step(PLACES[source], function, [PLACES[target]])


def convert(checked: Checked) -> tuple[Operands, list[Step]]:
    """The operands as the table describes them, and the steps that made them so."""
    first = [_step(name, function, name) for name, function in checked.changes.items()]
    operands, steps = extend(checked.operands, [], first)
    conversions: list[Step] = []
    for (name, operand), tensor in zip(TABLE.items(), operands, strict=True):
        if tensor is None:
            continue
        dtype, device = dtype_for(operand, tensor, operands.q), operands.q.device
        is_strided = operand.contiguous and not tensor.is_contiguous()
        if tensor.dtype == dtype and tensor.device == device and not is_strided:
            continue
        # Lengths or padding given for both sides stay one tensor, which backends make use of.
        last = [step for step in conversions if operands[step.source] is tensor]
        if last and name.startswith("kv_"):
            last[0].targets.append(PLACES[name])
        else:
            conversions.append(_step(name, partial(_convert, dtype, device, is_strided), name))
    return extend(operands, steps, conversions)


def _convert(dtype: torch.dtype, device: torch.device, is_strided: bool, tensor: Tensor) -> Tensor:
    if dtype == torch.int32 and tensor.dtype == torch.int64:
        tensor = tensor.clamp(-(1 << 31), (1 << 31) - 1)  # a value that wrapped could look right
    tensor = tensor.to(device, dtype)
    return tensor.contiguous() if is_strided else tensor


def seed_step(operands: Operands) -> list[Step]:
    return [_step("q", draw_seed, "seed")]


def draw_seed(like: Tensor) -> Tensor:
    """From torch's generator and on the device, so checkpoints and CUDA graphs treat it right."""
    return torch.randint(1 << 62, (2,), device=like.device)


def eager_supplies(operands: Operands, options: Options, needs_grad: bool) -> list[Step]:
    steps = []
    if _lacks_slopes(operands, options):
        slopes = with_slopes(operands, options).slopes
        steps.append(_step("q", lambda _: slopes, "slopes"))
    # Once for both passes, and for any backend: a checkpoint's rerun must save the same.
    lacks_bits = operands.mask is not None and operands.packed_mask is None
    if needs_grad and lacks_bits and operands.q.element_size() == 2:
        steps.append(_step("mask", pack_mask, "packed_mask"))
    return steps


def default_slopes(heads: int) -> list[float]:
    """The slopes of Press et al., "Train Short, Test Long" (2021), for a model's heads."""
    power = 1 << (heads.bit_length() - 1)
    regular = [2 ** (-8 * (head + 1) / power) for head in range(power)]
    return regular + [2 ** (-4 * (2 * head + 1) / power) for head in range(heads - power)]


def new_slopes(device: torch.device, total_heads: int, first: int, heads: int) -> Tensor:
    slopes = default_slopes(total_heads)[first : first + heads]
    return torch.tensor([slopes], dtype=torch.float32, device=device)


@cache  # never evicted, because a captured CUDA graph may point to one
def _kept_slopes(device: torch.device, pinned: bool, *share: int) -> Tensor:
    with torch.inference_mode(False):
        return new_slopes(device, *share).pin_memory() if pinned else new_slopes(device, *share)


def kept_slopes(device: torch.device, *share: int) -> Tensor:
    return _kept_slopes(device, False, *share)


def copied_slopes(device: torch.device, *share: int) -> Tensor:
    """Keeps nothing on a GPU, where the op's memory may belong to a CUDA graph's pool."""
    on_host = _kept_slopes(torch.device("cpu"), device.type == "cuda", *share)
    return on_host.to(device, non_blocking=True)


def with_slopes(
    operands: Operands, options: Options, make: Callable[..., Tensor] = kept_slopes
) -> Operands:
    """With the default slopes, if ALiBi is asked for and none are given."""
    if not _lacks_slopes(operands, options):
        return operands
    heads = canonical(operands, options).q.shape[2]
    first = options.head_offset if options.total_heads else 0
    slopes = make(operands.q.device, options.total_heads or heads, first, heads)
    return operands._replace(slopes=slopes)


def _lacks_slopes(operands: Operands, options: Options) -> bool:
    return options.bias_type == "alibi" and operands.slopes is None
