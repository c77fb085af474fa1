"""The contract between the attention op and a backend.

For query i and key j of one sequence, counted from the start of its storage:

    distance = (j + kv.offsets) - (i + q.offsets) - (kv_end - q_end if bottom_right else 0)
    visible  = both are real, -left <= distance <= right, and not mask[i, j]
    score    = softcap(scale * q.k) + bias_scale * bias[i, j] - slope * |distance|
    lse      = log(exp(sink) + sum of exp(score) over visible keys)
    out      = sum of dropout(exp(score - lse)) * v over visible keys

`q_end` and `kv_end` are one past the last real row. A query that is not real, or sees no key,
gives zeros and passes no gradient to q, k or v. What padding holds never reaches a result.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torch import Tensor

from te_attn._device import Device
from te_attn._problem import Problem

# One constraint: the reason for refusing, or None if the problem passes.
Rule = Callable[[Problem, Device], str | None]


class Rows(NamedTuple):
    """Which rows of the query side, or of the key side, are real. All contiguous.

    Values are never read on the host, so backends clamp them to the tensors' sizes.
    """

    cu_seqlens: Tensor | None = None  # int32 [batch + 1]; real rows come first
    starts: Tensor | None = None  # thd only, int32 [batch + 1]; None means cu_seqlens
    padding: Tensor | None = None  # bool [batch, seq], True hides; never with cu_seqlens
    offsets: Tensor | None = None  # int32 [batch], >= 0: position of row 0 in the whole sequence


class Inputs(NamedTuple):
    """The tensors of a call, on one device.

    q, k and v are views [batch, seq, heads, d] with any strides. A thd buffer is
    [1, tokens, heads, d], and a paged cache [pages, page_size, heads, d].
    """

    q: Tensor
    k: Tensor
    v: Tensor
    q_rows: Rows = Rows()
    kv_rows: Rows = Rows()
    bias: Tensor | None = None  # 4-D, broadcasts to [batch, heads, seq_q, seq_kv]
    mask: Tensor | None = None  # bool, True hides; shaped as the bias may be
    packed_mask: Tensor | None = None  # `mask` as prepared beforehand for flash
    slopes: Tensor | None = None  # float32 [1 or batch, heads]; always given for ALiBi
    sink: Tensor | None = None  # [heads], in the statistics' dtype
    seed: Tensor | None = None  # int64 [2], given when there is dropout
    page_table: Tensor | None = None  # int32 [batch, pages per sequence]


class Outputs(NamedTuple):
    """Uninitialised tensors that a forward fills completely.

    Statistics are contiguous [batch, heads, seq_q], or [1, heads, tokens] for thd, in float32
    (float64 for float64 inputs).
    """

    out: Tensor  # shaped as q with v's head size; dense in the caller's format
    lse: Tensor  # -inf for a row that is not real, or that has neither a key nor a sink
    # With a bias tensor: what rounding lse lost, so that a probability is
    # exp(score - lse - lse_residual) even when the whole row is biased by finfo.min. Flash and
    # unfused get it for any call that needs a gradient, to stay exact at very large scores.
    lse_residual: Tensor | None = None
    row_max: Tensor | None = None  # for max logit: the largest visible score, or -inf


class Gradients(NamedTuple):
    """Uninitialised tensors that a backward fills completely.

    dq, dk and dv have a contiguous last axis, and may be slices of one packed buffer.
    """

    dq: Tensor
    dk: Tensor
    dv: Tensor
    dbias: Tensor | None = None  # contiguous, with the bias's shape and dtype
    dsink: Tensor | None = None


class Repeat(NamedTuple):
    """Returned by a pass of ours that was one call of the extension, on the very tensors given."""

    launch: Any  # a _C.Launch
    tensors: tuple[Any, ...]  # the pass's arguments after the problem


class Backend(ABC):
    """One way to compute attention. It gives the right answer or refuses."""

    name: str
    rules: Iterable[Rule] = ()

    def refusals(self, problem: Problem, device: Device) -> list[str]:
        """Every reason why this backend cannot run the problem; empty if it can."""
        return [reason for rule in self.rules if (reason := rule(problem, device))]

    @abstractmethod
    def forward(self, problem: Problem, inputs: Inputs, outputs: Outputs) -> Repeat | None:
        """Fill `outputs`. The inputs' device is current, and no size is 0."""

    @abstractmethod
    def backward(
        self,
        problem: Problem,
        inputs: Inputs,
        outputs: Outputs,
        dout: Tensor,
        dlse: Tensor | None,
        gradients: Gradients,
    ) -> Repeat | None:
        """Fill `gradients`.

        `outputs` may be those of a larger problem of which these keys are a part, with no
        residual. `dout` is shaped as `out` with any strides; `dlse` is contiguous.
        """


class PlanError(RuntimeError):
    """A backend found, before it wrote anything, that it cannot run a problem it had accepted."""
