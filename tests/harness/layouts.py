"""Moves a case's dense values into the memory layout that it asks for, and results back."""

from itertools import accumulate

import torch

from harness.case import round_up


class Side:
    """The storage of the query rows or of the key rows."""

    def __init__(self, case, real, lengths):
        self.case, self.real = case, real
        slots = [round_up(length, case.gap or 1) for length in lengths]
        self.cu_seqlens = self._cumulative(lengths)
        self.starts = self._cumulative(slots)
        self.tokens = sum(slots) + case.tail
        if case.format == "thd":
            self.sequence, self.row = real.nonzero(as_tuple=True)
            self.token = self.starts[self.sequence] + self.row

    def _cumulative(self, lengths):
        return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=self.real.device)

    def store(self, dense, format=None):
        """From [batch, seq, heads, d] to the case's format, with garbage in what is not real."""
        garbage, format = float(self.case.garbage), format or self.case.format
        if format == "thd":
            stored = dense.new_full((self.tokens, *dense.shape[2:]), garbage)
            stored[self.token] = dense[self.sequence, self.row]
            return stored
        stored = dense.masked_fill(~self.real[:, :, None, None], garbage)
        return stored.transpose(0, 1).contiguous() if format == "sbhd" else stored

    def load(self, stored, blank=0.0, format=None):
        """The inverse of `store`. Gaps and the tail must hold `blank`."""
        format = format or self.case.format
        if format != "thd":
            return stored.transpose(0, 1) if format == "sbhd" else stored
        dense = stored.new_full((*self.real.shape, *stored.shape[1:]), blank)
        dense[self.sequence, self.row] = stored[self.token]
        unused = stored.index_fill(0, self.token, blank)
        assert (unused == blank).all(), f"a gap or the tail of a packed result is not {blank}"
        return dense

    def store_statistic(self, dense):
        """From [batch, heads, seq] to the shape of the log-sum-exp."""
        format = "thd" if self.case.format == "thd" else "bshd"
        return self.store(dense.mT[..., None], format).squeeze(-1).mT

    def load_statistic(self, stored):
        format = "thd" if self.case.format == "thd" else "bshd"
        return self.load(stored.mT, -torch.inf, format).mT


def scatter_in_memory(tensor, memory):
    """A copy with the same values and unusual strides or alignment, with NaN in between."""
    *rows, heads, size = tensor.shape

    def buffer(*shape):
        return tensor.new_full(shape, torch.nan)

    if memory == "transposed":
        view = buffer(*rows[:-1], heads, rows[-1], size).transpose(-2, -3)
    elif memory == "sliced":
        view = buffer(*rows, heads + 1, size + 16)[..., 1:, 8:-8]
    elif memory == "strided":
        view = buffer(*rows, heads, 2 * size)[..., ::2]
    elif memory == "misaligned":
        view = buffer(tensor.numel() + 1)[1:].view(tensor.shape)
    else:
        return tensor
    return view.copy_(tensor)


def pack(case, q, k, v):
    """The leaves of the autograd graph, and the positional and keyword arguments passing them."""
    if not case.packing:
        leaves = [scatter_in_memory(t, case.memory).requires_grad_(case.train) for t in (q, k, v)]
        if case.values_in_keys:  # with a gradient of its own all the same
            leaves[2] = leaves[1].detach()[..., : case.head_v].requires_grad_(case.train)
        return leaves, leaves, {}
    axis = _packed_axis(case)
    apart, together = ([], [q, k, v]) if "3" in case.packing else ([q], [k, v])
    leaves = [t.requires_grad_(case.train) for t in (*apart, torch.stack(together, axis))]
    if not case.declared:
        return leaves, unpack(case, leaves), {}
    name = "kv_layer" if apart else "qkv_layer"
    return leaves, apart, {name: leaves[-1], "qkv_interleave_dim": axis}


def unpack(case, leaves):
    """q, k and v, or their gradients."""
    return [*leaves[:-1], *leaves[-1].unbind(_packed_axis(case))] if case.packing else leaves


def _packed_axis(case):
    return -2 if case.packing.startswith("h") else -3
