"""Applies a score function to one block of products at a time, and differentiates it there."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from te_attn._core.operands import CAPTURED
from te_attn._core.problem import Problem
from te_attn._torch.backends.unfused.tiling import Group, add_rows
from te_attn._torch.internals import as_outside_an_op
from te_attn._torch.score.evaluate import evaluate


class AfterScoreFunction:
    """The problem as the softmax step sees it: its products are scaled and capped already."""

    scale, softcap = 1.0, 0.0

    def __init__(self, problem: Problem) -> None:
        self._problem = problem

    def __getattr__(self, name: str) -> Any:
        return getattr(self._problem, name)


class ScoreBlocks:
    """`tensors` has the captured ones and, in a backward, their gradients, by their keywords."""

    def __init__(self, problem: Problem, spans: Tensor, tensors: Mapping[str, Tensor]) -> None:
        assert problem.score_function is not None
        self._problem, self._function, self._spans = problem, problem.score_function, spans
        self._captured = [tensors[name] for name in CAPTURED if name in tensors]
        named = {slot: tensors.get(f"d{name}") for slot, name in enumerate(CAPTURED)}
        self._gradients = {slot: each for slot, each in named.items() if each is not None}
        self._sums = {
            slot: each.new_zeros(each.numel(), dtype=torch.promote_types(each.dtype, torch.float32))
            for slot, each in self._gradients.items()
        }

    def apply(self, products: Tensor, group: Group, rows: range, keys: range) -> Tensor:
        """The modified scores of a block [tiles, heads, rows, keys], which becomes the current."""
        cap, scores = self._problem.softcap, products.mul_(self._problem.scale)
        scores = scores.div_(cap).tanh_().mul_(cap) if cap else scores
        self._arguments = {"score": scores, **self._positions(group, rows, keys)}
        return torch.empty_like(scores).copy_(self._evaluate(self._function.program.result))

    def pull_back(self, gradient: Tensor) -> Tensor:
        """From the gradient of the current block's modified scores to that of its products."""
        is_live = gradient != 0  # where it is not, a derivative may be NaN
        if (step := self._function.program.gradient) is not None:
            dscores = self._evaluate(step, gradient=gradient)
        else:
            dscores = self._differentiate(gradient, is_live)
        if cap := self._problem.softcap:
            dscores = dscores * (1 - (self._arguments["score"] / cap).square())
        return torch.where(is_live, dscores * self._problem.scale, 0)

    def finish(self) -> None:
        for slot, gradient in self._gradients.items():
            gradient.copy_(self._sums[slot].view(gradient.shape))

    def _differentiate(self, gradient: Tensor, is_live: Tensor) -> Tensor:
        """The leaves are the elements read, so that a block's work does not grow with a tensor."""
        leaves, places = [self._arguments["score"].detach().requires_grad_()], []

        def load(slot: int, indices: Sequence[Tensor]) -> Tensor:
            elements = self._load(slot, indices)
            if slot not in self._sums:
                return elements
            leaves.append(elements.to(gradient.dtype).requires_grad_())
            places.append((slot, indices))
            return torch.where(is_live, leaves[-1], leaves[-1].detach())

        no_hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach)
        with as_outside_an_op(), no_hooks, torch.enable_grad():
            modified = self._evaluate(self._function.program.result, load, score=leaves[0])
            if not modified.requires_grad:
                return torch.zeros_like(gradient)
            modified = modified.expand_as(gradient)
            dscores, *others = torch.autograd.grad(
                modified, leaves, gradient, materialize_grads=True
            )
        for (slot, indices), terms in zip(places, others, strict=True):
            flat = torch.zeros_like(terms, dtype=torch.int64)
            for index, size in zip(indices, self._captured[slot].shape, strict=True):
                flat = flat * size + index
            total = self._sums[slot]
            add_rows(
                total, flat.flatten(), terms.flatten().to(total.dtype), self._problem.deterministic
            )
        return dscores

    def _evaluate(self, step: int, load: Any = None, **arguments: Tensor) -> Tensor:
        arguments = self._arguments | arguments
        return evaluate(self._function, step, arguments, self._captured, load or self._load)

    def _load(self, slot: int, indices: Sequence[Tensor]) -> Tensor:
        return self._captured[slot].detach()[tuple(indices)]

    def _positions(self, group: Group, rows: range, keys: range) -> dict[str, Tensor]:
        problem, spans = self._problem, self._spans[group.sequences]

        def counted(start: int, stop: int) -> Tensor:
            return torch.arange(start, stop, dtype=torch.int32, device=spans.device)

        first_query = spans[:, 0, 3] + (0 if group.first_rows is None else group.first_rows)
        batch = counted(problem.batch_offset, problem.batch_offset + problem.batch)[group.sequences]
        return {
            "batch": batch.view(-1, 1, 1, 1),
            "head": counted(problem.head_offset, problem.head_offset + problem.heads)[
                :, None, None
            ],
            "q_index": first_query.view(-1, 1, 1, 1) + counted(rows.start, rows.stop)[:, None],
            "kv_index": spans[:, 1, 3].view(-1, 1, 1, 1) + counted(keys.start, keys.stop),
        }
