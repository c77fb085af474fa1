"""A contestant's entry for one case, and the calls that are made from it."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from te_attn._bench.case import Case


class UnsupportedError(Exception):
    """The contestant does not offer this workload."""


class Entry(NamedTuple):
    attend: Callable[[Tensor, Tensor, Tensor], Tensor]
    swap: tuple[int, int] | None = None  # the axes that turn [batch, seq, heads, d] into its order
    trainable: Mapping[str, Tensor] = {}
    context: Callable[[], AbstractContextManager[Any]] = contextlib.nullcontext
    note: Callable[[], str] = str  # asked after a call
    tolerance: float = 0  # of its relative error, where 8 bits make that more than the dtype's
    decode: Callable[[Tensor], Tensor] = Tensor.detach  # its output, to be checked

    def arrange(self, tensor: Tensor) -> Tensor:
        """To the contestant's order of axes, or back."""
        return tensor.transpose(*self.swap) if self.swap else tensor


class Call:
    """One forward, or forward and backward, with every view made beforehand."""

    def __init__(self, case: Case, entry: Entry, train: bool) -> None:
        self.entry, self.train = entry, train
        self.qkv = [
            entry.arrange(x).detach().requires_grad_(train) for x in (case.q, case.k, case.v)
        ]
        self.leaves = [*self.qkv, *entry.trainable.values()]
        self.dout = entry.arrange(case.dout)
        self.out_shape = self.dout.shape
        steps = [self.qkv]
        if case.workload.growing_keys:
            steps = [
                [self.qkv[0], *(entry.arrange(x[:, :length]) for x in (case.k, case.v))]
                for length in range(1, case.workload.seq_kv + 1)
            ]
        self._steps = itertools.cycle(steps)

    @contextlib.contextmanager
    def context(self) -> Iterator[None]:
        with self.entry.context(), torch.set_grad_enabled(self.train):
            yield

    def __call__(self) -> None:
        out = self.entry.attend(*next(self._steps))
        if self.train:
            torch.autograd.grad(out, self.leaves, self.dout)

    def results(self) -> dict[str, Tensor]:
        """Run once, and name the results in the case's own layout. Comes before any timing."""
        out = self.entry.attend(*self.qkv)
        results = {"out": self.entry.arrange(self.entry.decode(out).reshape(self.out_shape))}
        if self.train:
            self.dout = self.dout.reshape(out.shape)  # DotProductAttention merges the heads
            grads = torch.autograd.grad(out, self.leaves, self.dout)
            names = ["dq", "dk", "dv", *("d" + name for name in self.entry.trainable)]
            results.update(
                zip(names, [*map(self.entry.arrange, grads[:3]), *grads[3:]], strict=True)
            )
        return results


@contextlib.contextmanager
def environment(**variables: str) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)
