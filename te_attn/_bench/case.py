"""A workload's tensors, and what its masks and biases mean."""

from __future__ import annotations

import itertools
import math
from functools import cached_property

import torch
from torch import Tensor

from te_attn._bench.activations import activations
from te_attn._bench.flexible import count_by_block, make_block_mask, make_mask_mod, make_score_fn
from te_attn._bench.workload import Workload
from te_attn._torch.op.steps import default_slopes

_MASK_BLOCK = 128


class Case:
    """q, k, v and dout are [batch, seq, heads, d] with any strides, or [tokens, heads, d]."""

    def __init__(self, workload: Workload, device: torch.device) -> None:
        self.workload = row = workload
        self.device = device
        self.dtype: torch.dtype = getattr(torch, row.dtype)
        self.scale = row.head_qk**-0.5
        self._generator = torch.Generator(device).manual_seed(0)

        if row.captured_layer is not None:
            self.q, self.k, self.v = (
                tensor.to(device, self.dtype).repeat(row.batch, 1, 1, 1)
                for tensor in activations(row.captured_layer)
            )
        elif row.packed_qkv:
            self.q, self.k, self.v = self._rows(row.seq_q, 3, row.heads, row.head_qk).unbind(-3)
        else:
            self.q = self._rows(row.seq_q, row.heads, row.head_qk)
            self.k = self._rows(row.seq_kv, row.kv_heads, row.head_qk)
            self.v = self._rows(row.seq_kv, row.kv_heads, row.head_v)
        if row.values_in_keys:
            self.v = self.k[..., : row.head_v]
        self.q *= row.query_gain
        self.dout = self._rows(row.seq_q, row.heads, row.head_v)

        self.starts = [0, *itertools.accumulate(row.lengths)]
        self.cu_seqlens = torch.tensor(self.starts, dtype=torch.int32, device=device)
        if row.padding_mask:
            # SDPA masks only keys, so padded queries must get no gradient, as in a real loss.
            self.dout *= self.real_keys.transpose(1, 3)
        self.trainable: dict[str, Tensor] = {}
        self.bias: Tensor | None = None
        if row.bias_shape:
            bias = self._normal(*row.bias_shape)
            self.bias = bias.float() if row.float32_bias else bias
            self.trainable = {} if row.key_bias else {"bias": self.bias}
        if row.sink:
            self.trainable["sink"] = self._normal(row.heads)
        if row.score_fn == "table":
            self.trainable["table"] = self._normal(row.heads, 2 * row.seq_kv - 1).float()
        for tensor in self.trainable.values():
            tensor.requires_grad_()
        self.slopes = torch.tensor(default_slopes(row.heads), device=device)
        self.mask = self._block_mask() if "mask" in row.features else None
        self.score_fn = self.mask_mod = self.block_mask = None
        if row.score_fn:
            self.score_fn = make_score_fn(row.score_fn, self.slopes, self.trainable.get("table"))
        if row.mask_mod:
            self.mask_mod = make_mask_mod(row.mask_mod, row.seq_kv, device)
            self._block_counts = count_by_block(self.mask_mod, row.seq_kv, device)
            self.block_mask = make_block_mask(self.mask_mod, self._block_counts)

    def sequence(self, tensor: Tensor, index: int) -> Tensor:
        """The real rows of one sequence of q, k, v, the output or a gradient."""
        if self.workload.format == "thd":
            return tensor[self.starts[index] : self.starts[index + 1]]
        return tensor[index, : self.workload.lengths[index] if self.workload.lengths else None]

    def real_rows(self, tensor: Tensor) -> Tensor:
        if "padding" not in self.workload.features:
            return tensor
        positions = torch.arange(tensor.size(1), device=self.device)
        return tensor[positions < self.cu_seqlens.diff()[:, None]]

    def visible(self, query: Tensor, key: Tensor) -> Tensor:
        """Whether a real query sees a real key of its sequence."""
        row = self.workload
        if self.mask_mod:
            return self.mask_mod(0, 0, query, key)
        if self.mask is not None:
            return ~self.mask[query, key]
        distance = query + row.shift - key
        if not row.causal:
            return torch.ones_like(distance, dtype=torch.bool)
        return distance >= 0 if row.window < 0 else (distance >= 0) & (distance <= row.window)

    @cached_property
    def real_keys(self) -> Tensor:
        """Bool [batch, 1, 1, seq_kv]."""
        keys = torch.arange(self.workload.seq_kv, device=self.device)
        return keys < self.cu_seqlens.diff()[:, None, None, None]

    def alibi(self, head: Tensor | int, query: Tensor, key: Tensor) -> Tensor:
        return -self.slopes[head] * (query + self.workload.shift - key).abs()

    def flops(self, mode: str) -> float:
        """Of the visible scores alone. A backward counts as 2.5 forwards."""
        row = self.workload
        forward = 2 * (row.head_qk + row.head_v) * row.heads * self._visible_scores
        return forward * (3.5 if mode == "train" else 1.0)

    @cached_property
    def pages(self) -> tuple[Tensor, Tensor, Tensor]:
        """k and v as shuffled pages, and the table that puts them in order."""
        row = self.workload
        k, v = (tensor.reshape(-1, row.page_size, *tensor.shape[2:]) for tensor in (self.k, self.v))
        order = torch.randperm(len(k), generator=self._generator, device=self.device)
        k = k[order]
        v = k[..., : row.head_v] if row.values_in_keys else v[order]
        return k, v, order.argsort().int().view(row.batch, -1)

    @cached_property
    def _visible_scores(self) -> int:
        row = self.workload
        if self.mask_mod:
            return row.batch * int(self._block_counts.sum())
        if self.mask is not None:
            corners = [self.mask[:length, :length] for length in row.lengths] or [self.mask]
            visible = sum(corner.numel() - int(corner.count_nonzero()) for corner in corners)
            return visible if row.lengths else row.batch * visible
        if row.lengths:
            return sum(self._scores_in(length, length) for length in row.lengths)
        return row.batch * self._scores_in(row.seq_q, row.seq_kv)

    def _scores_in(self, queries: int, keys: int) -> int:
        row = self.workload
        if not row.causal:
            return queries * keys
        diagonal = torch.arange(queries) + row.shift
        first = (diagonal - row.window).clamp(min=0) if row.window >= 0 else 0
        return int(((diagonal + 1).clamp(max=keys) - first).clamp(min=0).sum())

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=self.device, dtype=self.dtype)

    def _rows(self, seq: int, *tail: int) -> Tensor:
        row = self.workload
        if row.format == "thd":
            return self._normal(sum(row.lengths), *tail)
        if row.format == "sbhd":
            return self._normal(seq, row.batch, *tail).transpose(0, 1)
        return self._normal(row.batch, seq, *tail)

    def _block_mask(self) -> Tensor:
        row = self.workload
        shape = [math.ceil(seq / _MASK_BLOCK) for seq in (row.seq_q, row.seq_kv)]
        kept = torch.rand(shape, generator=self._generator, device=self.device) < 0.25
        kept.fill_diagonal_(True)
        kept = kept.repeat_interleave(_MASK_BLOCK, 0).repeat_interleave(_MASK_BLOCK, 1)
        return ~kept[: row.seq_q, : row.seq_kv].tril()
