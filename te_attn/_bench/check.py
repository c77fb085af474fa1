"""Holds a contestant's results to a float32 reference, on a sample of sequences and heads."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from te_attn._bench.case import Case
from te_attn._bench.flexible import make_score_fn

# Of the error's norm over the result's. Right answers come to a third of these or less.
_TOLERANCES = {"bfloat16": 2e-2, "float16": 4e-3, "float32": 1e-4, "float64": 1e-4}
_SAMPLED_SEQUENCES = 8
_SCORES_AT_ONCE = 1 << 26


class WrongResultError(Exception):
    pass


class _Sample(NamedTuple):
    sequence: int
    kv_head: int


class Reference:
    """The exact output, and gradients if asked, for a few key heads and their query heads."""

    def __init__(self, case: Case, with_gradients: bool) -> None:
        self.case = case
        self.group = case.workload.heads // case.workload.kv_heads
        self.samples = self._choose_samples()
        # The bias and the sink of the last key head's group.
        self.shared = {
            name: tensor.detach().squeeze(0) if name == "bias" else tensor.detach()
            for name, tensor in case.trainable.items()
        }
        for name, tensor in self.shared.items():
            self.shared[name] = tensor[-self.group :].float().clone().requires_grad_(with_gradients)
        parts: dict[str, list[Tensor]] = {}
        for sample in self.samples:
            for name, tensor in self._compute(sample, with_gradients).items():
                parts.setdefault(name, []).append(tensor.flatten())
        self.expected = {name: torch.cat(tensors) for name, tensors in parts.items()}
        # Their gradients are sums over the batch, known only if the sample has every sequence.
        if with_gradients and case.workload.batch <= _SAMPLED_SEQUENCES:
            for name, tensor in self.shared.items():
                self.expected["d" + name] = _gradient(tensor).flatten()

    def verify(self, results: Mapping[str, Tensor], tolerance: float = 0) -> float:
        """The largest relative error of `results`. Raises WrongResultError if it is too large."""
        errors = []
        for name, tensor in results.items():
            is_shared = name[1:] in self.shared
            if not (tensor if is_shared else self.case.real_rows(tensor)).isfinite().all():
                raise WrongResultError(f"{name} is not finite")
            if name in self.expected:
                errors.append(self._judge(name, self._sampled(name, tensor).float(), tolerance))
        return max(errors)

    def _judge(self, name: str, actual: Tensor, tolerance: float) -> float:
        row, expected = self.case.workload, self.expected[name]
        size = float(expected.norm())
        error = float((actual - expected).norm()) / max(size, 1e-3 * math.sqrt(expected.numel()))
        # Each contestant drops other scores: the result is the reference plus noise of known size.
        noise = math.sqrt(row.dropout / (1 - row.dropout))
        # The sink's gradient is a few sums of many terms that nearly cancel.
        allowed = max(_TOLERANCES[row.dtype], tolerance) * (5 if name == "dsink" else 1) + 2 * noise
        if error > allowed:
            raise WrongResultError(
                f"{name} is off by {error:.1e} of its norm ({allowed:.0e} passes)"
            )
        if noise and name == "out":
            # Each row counts alike, or the first few of a causal mask would decide it by chance.
            rows, right = actual.view(-1, row.head_v), expected.view(-1, row.head_v)
            gain = float(((rows * right).sum(1) / right.square().sum(1)).nanmean())
            if error < noise / 2 or abs(gain - 1) > 0.05:
                raise WrongResultError(f"dropout gave noise of {error:.2f} and gain of {gain:.2f}")
        return error

    def _choose_samples(self) -> list[_Sample]:
        row = self.case.workload
        last, last_head = row.batch - 1, row.kv_heads - 1
        if self.case.trainable:
            count = min(row.batch, _SAMPLED_SEQUENCES)
            return [_Sample(last - index, last_head) for index in range(count)]
        samples = [_Sample(0, 0), _Sample(last, last_head)]
        if row.seq_kv < 8192:
            samples += [_Sample(last // 3, last_head // 2), _Sample(last // 2, last_head // 3)]
        if row.lengths:
            samples += [_Sample(row.lengths.index(pick(row.lengths)), 0) for pick in (min, max)]
        return list(dict.fromkeys(samples))

    def _heads_of(self, tensor: Tensor, sample: _Sample) -> Tensor:
        """[heads, seq, d]: a key head, or the query heads that share it."""
        heads = tensor.size(-2) // self.case.workload.kv_heads
        rows = self.case.sequence(tensor, sample.sequence)
        return rows[:, sample.kv_head * heads : (sample.kv_head + 1) * heads].transpose(0, 1)

    def _sampled(self, name: str, tensor: Tensor) -> Tensor:
        if name[1:] in self.shared:
            return tensor.flatten()[-self.expected[name].numel() :]
        return torch.cat([self._heads_of(tensor, sample).flatten() for sample in self.samples])

    def _compute(self, sample: _Sample, with_gradients: bool) -> dict[str, Tensor]:
        case = self.case
        q, k, v = (
            self._heads_of(tensor, sample).float().clone().requires_grad_(with_gradients)
            for tensor in (case.q, case.k, case.v)
        )
        dout = self._heads_of(case.dout, sample)
        out = torch.empty_like(dout, dtype=torch.float32)
        for rows in _chunks(q.size(1), _SCORES_AT_ONCE // (self.group * k.size(1))):
            chunk = self._probabilities(q, k, sample, rows) @ v
            if with_gradients:
                chunk.backward(dout[:, rows].float())
            out[:, rows] = chunk.detach()
        if not with_gradients:
            return {"out": out}
        return {"out": out, "dq": _gradient(q), "dk": _gradient(k), "dv": _gradient(v)}

    def _probabilities(self, q: Tensor, k: Tensor, sample: _Sample, rows: slice) -> Tensor:
        case, row = self.case, self.case.workload
        queries = torch.arange(rows.start, rows.stop, device=case.device)[:, None]
        keys = torch.arange(k.size(1), device=case.device)
        scores = (q[:, rows] * case.scale) @ k.mT
        if row.softcap:
            scores = row.softcap * torch.tanh(scores / row.softcap)
        if row.score_fn:
            first, heads = sample.kv_head * self.group, torch.arange(self.group, device=case.device)
            score_fn = make_score_fn(row.score_fn, case.slopes[first:], self.shared.get("table"))
            scores = score_fn(scores, sample.sequence, heads[:, None, None], queries, keys)
        if case.bias is not None:
            bias = case.bias[sample.sequence] if row.key_bias else self.shared["bias"][:, rows]
            factor = case.scale if row.bias_type == "pre_scale_bias" else 1.0
            scores = scores + factor * bias[..., : len(keys)].float()
        if row.bias_type == "alibi":
            heads = sample.kv_head * self.group + torch.arange(self.group, device=case.device)
            scores = scores + case.alibi(heads[:, None, None], queries, keys)
        scores = scores.masked_fill(~case.visible(queries, keys), -math.inf)
        if not row.sink:
            return scores.softmax(-1).nan_to_num()  # a row that sees no key gives zeros
        sink = self.shared["sink"][:, None, None].expand(-1, len(queries), 1)
        return torch.cat([scores, sink], -1).softmax(-1)[..., :-1]


def _chunks(total: int, step: int) -> Iterator[slice]:
    for start in range(0, total, max(step, 1)):
        yield slice(start, min(start + max(step, 1), total))


def _gradient(tensor: Tensor) -> Tensor:
    assert tensor.grad is not None
    return tensor.grad
