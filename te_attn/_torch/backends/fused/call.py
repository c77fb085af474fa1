"""Gathers the tensors of one cuDNN call, with the guards that both passes share."""

from __future__ import annotations

import torch
from torch import Tensor

from te_attn._core import extension
from te_attn._core.operands import Inputs
from te_attn._core.problem import Problem
from te_attn._core.rules.fused_geometry import geometry_of, may_have_dead_rows
from te_attn._torch import devices
from te_attn._torch.backends.fused import plans
from te_attn._torch.internals import raw_stream

ALIGNMENT = 16  # bytes


class CudnnCall:
    """One run of a forward or backward plan."""

    def __init__(self, problem: Problem, inputs: Inputs, *, backward: bool) -> None:
        self.problem, self.inputs = problem, inputs
        self.device = inputs.q.device
        self.geometry = geometry_of(problem, devices.describe(self.device).arch, backward)
        self.guards = extension.part("fused")
        self.stream = raw_stream(self.device.index)
        self.tensors: dict[str, Tensor] = {}
        self.q_states: Tensor | None = None
        self.kv_states: Tensor | None = None
        self.shifts: Tensor | None = None  # what was subtracted from each row of the bias
        if may_have_dead_rows(problem):
            self.q_states = self.empty(inputs.q.shape[:2], torch.uint8)
            self.kv_states = self.empty(inputs.k.shape[:2], torch.uint8)
        self._to_clean: list[tuple[Tensor, Tensor, Tensor | None, Tensor | None]] = []
        self._to_copy_back: list[tuple[Tensor, Tensor]] = []

        for role, tensor in (("q", inputs.q), ("k", inputs.k), ("v", inputs.v)):
            self.read(role, tensor)
        if inputs.slopes is not None:
            self.tensors["slopes"] = _aligned(inputs.slopes.contiguous())[:, :, None, None]
        if inputs.seed is not None and problem.dropout:
            # The second word is left out: cuDNN wants it aligned, and a multiple of 4.
            self.tensors["seed"] = _aligned(_seed_of_shard(problem, inputs, inputs.seed))
            self.tensors["counter"] = torch.zeros(1, dtype=torch.int64, device=self.device)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def read(self, role: str, tensor: Tensor, residual: Tensor | None = None) -> None:
        """Give cuDNN an input [batch, rows, heads, d]: in place if it can be, or else a copy."""
        if not self._is_addressable(tensor):
            tensor = tensor.clone(memory_format=torch.contiguous_format)
        shape = self._plan_shape(role, tensor)
        # A dense plan multiplies padding by 0, which lets NaN through. The saved output is clean.
        has_garbage = self.problem.padding != "none" and not self.geometry.ragged and role != "out"
        if has_garbage or residual is not None or shape != tensor.shape:
            states = self.kv_states if role in plans.KEY_ROLES else self.q_states
            source, tensor = tensor, self.empty(shape, tensor.dtype)
            self._to_clean.append((source, tensor, states, residual))
        self.tensors[role] = tensor

    def write(self, role: str, tensor: Tensor) -> None:
        """Have cuDNN fill an output [batch, rows, heads, d]."""
        shape = self._plan_shape(role, tensor)
        if shape != tensor.shape or not self._is_addressable(tensor):
            target, tensor = tensor, self.empty(shape, tensor.dtype)
            self._to_copy_back.append((target, tensor))
        self.tensors[role] = tensor

    def share_layout(self, *roles: str) -> None:
        """Give tensors of one shape the same strides, by copying if they differ."""
        tensors = [self.tensors[role] for role in roles]
        if len({(plans.row_stride(tensor), tensor.stride(2)) for tensor in tensors}) == 1:
            return
        for role, tensor in zip(roles, tensors, strict=True):
            if tensor.is_contiguous():
                continue
            self.tensors[role] = self.empty(tensor.shape, tensor.dtype)
            if role == "dq":
                self._to_copy_back.append((tensor, self.tensors[role]))
            else:
                self.tensors[role].copy_(tensor)

    def statistic(self, role: str) -> Tensor:
        """A new [batch, heads, rows], laid out as the plan wants."""
        batch, rows, heads, _ = self.inputs.q.shape
        if self.geometry.ragged:
            tensor = self.empty((batch, rows, heads), torch.float32).transpose(1, 2)
        else:
            tensor = self.empty((batch, heads, rows), torch.float32)
        self.tensors[role] = tensor
        return tensor

    def locate_rows(self) -> None:
        """Once all rows are given: find their states, lengths and offsets."""
        if self.geometry.has_lengths:
            q_side = self._side("q", plans.QUERY_ROLES + plans.STATISTIC_ROLES, self.q_states)
            kv_side = self._side("kv", plans.KEY_ROLES, self.kv_states)
            native = extension.native(self.problem)
            self.guards.locate_rows(native, self.inputs, q_side, kv_side, self.stream)

    def fill_copies(self) -> None:
        """Once the rows are located and the bias is staged."""
        for copy in self._to_clean:
            native = extension.native(self.problem)
            self.guards.copy_live_rows(native, *copy, self.shifts, self.stream)

    def run(self) -> None:
        plans.run_plan(self.geometry, self.tensors, self.stream)
        for target, result in self._to_copy_back:
            target.copy_(result[:, : target.shape[1]])

    def _side(self, name: str, roles: tuple[str, ...], states: Tensor | None) -> tuple[object, ...]:
        """`Side` in csrc/fused/guards.h."""
        geometry, tensors = self.geometry, self.tensors
        lengths = tensors[f"lengths_{name}"] = self.empty((geometry.batch,), torch.int32)
        max_length = geometry.seq_q if name == "q" else geometry.seq_kv
        if not geometry.ragged:
            return max_length, lengths, states, None, ()
        present = [role for role in roles if role in tensors]
        strides = [
            geometry.heads if role in plans.STATISTIC_ROLES else plans.row_stride(tensors[role])
            for role in present
        ]
        columns = geometry.batch // 2 * 2 + 2  # batch + 1, with every row aligned
        offsets = self.empty((len(present), columns), torch.int64)
        tensors.update(zip([f"{role}_offsets" for role in present], offsets.unbind(), strict=True))
        return max_length, lengths, states, offsets, strides

    def _plan_shape(self, role: str, tensor: Tensor) -> tuple[int, ...]:
        if self.geometry.ragged or role not in plans.KEY_ROLES:
            return tensor.shape
        batch, _, heads, width = tensor.shape
        return batch, self.geometry.seq_kv, heads, width

    def _is_addressable(self, tensor: Tensor) -> bool:
        """Whether cuDNN can use the tensor where it is."""
        batch, rows, heads, width = tensor.shape
        batch_step, row_step, head_step, step = tensor.stride()
        if step != 1 or tensor.data_ptr() % ALIGNMENT:
            return False
        for size, stride in ((batch, batch_step), (rows, row_step), (heads, head_step)):
            if size > 1 and (stride < width or stride * 2 % ALIGNMENT):
                return False
        if not self.geometry.ragged:
            return True
        token_step = plans.row_stride(tensor)
        evenly_spaced = batch == 1 or batch_step == rows * token_step
        return evenly_spaced and (heads == 1 or head_step < token_step)


def _seed_of_shard(problem: Problem, inputs: Inputs, seed: Tensor) -> Tensor:
    """cuDNN counts positions from 0, so shards that shared a seed would drop alike."""
    if problem.head_offset or problem.batch_offset:
        seed = seed ^ (problem.head_offset << 46 ^ problem.batch_offset << 30)
    for rows, spread in ((inputs.q_rows, 0x9E3779B9), (inputs.kv_rows, 0x85EBCA6B)):
        if rows.offsets is not None:
            seed = seed.add(rows.offsets.sum(), alpha=spread)
    return seed


def _aligned(tensor: Tensor) -> Tensor:
    return tensor.clone() if tensor.data_ptr() % ALIGNMENT else tensor
