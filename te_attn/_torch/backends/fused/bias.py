"""The one additive tensor that cuDNN takes: bias, mask and key padding together."""

from __future__ import annotations

import torch
from torch import Tensor

from te_attn._core import extension
from te_attn._core.rules.fused_geometry import aligned_keys
from te_attn._torch.backends.fused.call import CudnnCall


def add_bias(call: CudnnCall, *, backward: bool = False, with_gradient: bool = False) -> None:
    """Stage the bias, and room for its gradient. The call's rows must have been located."""
    problem, inputs = call.problem, call.inputs
    by_mask = problem.padding == "mask"
    shapes = [tensor.shape[:3] for tensor in (inputs.bias, inputs.mask) if tensor is not None]
    # cuDNN does not sum a bias's gradient over rows.
    least = (problem.batch if by_mask else 1, 1, problem.seq_q if with_gradient else 1)
    batch, heads, rows = (max(sizes) for sizes in zip(least, (1, 1, 1), *shapes, strict=True))
    keys = call.geometry.seq_kv
    shape = (batch, heads, rows, aligned_keys(keys))
    # A scaled bias would lose bits in 16.
    is_float32 = problem.bias_dtype == "float32" or problem.bias_type == "pre_scale_bias"
    dtype = torch.float32 if is_float32 else inputs.q.dtype

    staged = call.tensors["bias"] = call.empty(shape, dtype)[..., :keys]
    q_states = call.q_states if by_mask and rows > 1 else None
    kv_states = call.kv_states if by_mask else None
    if inputs.bias is not None:
        call.shifts = call.empty(shape[:3], torch.float32)
    native = extension.native(problem)
    call.guards.stage_bias(
        native, inputs, q_states, kv_states, staged, is_float32, call.shifts, call.stream
    )
    if backward:  # it misreads a bias of one row, but follows a stride of 0
        call.tensors["bias"] = staged.expand(-1, -1, problem.seq_q, -1)
    if with_gradient:  # cuDNN writes it in 16 bits only, and not in the tiles that it skips
        call.tensors["dbias"] = inputs.q.new_zeros(shape)[..., :keys]


def collect_bias_gradient(call: CudnnCall, dbias: Tensor) -> None:
    """Reduce the staged bias's gradient to the caller's shape."""
    gradient = call.tensors["dbias"][..., : call.problem.seq_kv]
    axes = [axis for axis in range(4) if dbias.shape[axis] != gradient.shape[axis]]
    if axes:
        gradient = gradient.sum(axes, keepdim=True, dtype=torch.float32)
    if dbias.dtype == torch.float32:
        gradient = gradient.float()
    torch.mul(gradient, call.problem.bias_scale, out=dbias)
