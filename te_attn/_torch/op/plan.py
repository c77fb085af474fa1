"""Plans: everything about a pass that is decided before its tensors' addresses are known."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from te_attn._core.capabilities import PlanError, as_given_to
from te_attn._core.operands import PLACES, Results
from te_attn._core.options import Options
from te_attn._core.rules import BACKENDS
from te_attn._core.selection.selector import Selection
from te_attn._core.selection.settings import Settings
from te_attn._torch.backends import PLANNERS
from te_attn._torch.backends.widening import Widening
from te_attn._torch.devices import describe
from te_attn._torch.internals import ALLOCATORS, current_gpu
from te_attn._torch.op.layout import Spec
from te_attn._torch.selection.choices import choose_again
from te_attn._torch.selection.record import Record

Tensors = Sequence[Any]
Choice = tuple[Selection, Options, Settings, torch.device]
_KEYS = PLACES["k"]


class Plan:
    """A forward or a backward, ready to run on any tensors like those that it was made for."""

    needs_grad = False  # whether autograd must see the run
    is_reusable = True  # False if each call must plan anew, to check its values or to be tuned
    serves_like_lengths = False  # whether it runs all its problem's `like_key_lengths`
    after_run: Callable[[Tensors, str], None] | None = None  # takes the operands and the backend
    described: Sequence[Any] = ()  # the tensors that a backward expects to find saved
    operand_count = differentiable_count = 0  # up to the last that is given

    def __init__(
        self, choice: Choice, results: Sequence[Spec | None], direction: str, keeps_lse: bool = True
    ) -> None:
        """`direction` is "forward" or "backward". Without `keeps_lse`, that result may be None."""
        selection, self.options, self._settings, self._device = choice
        self._results, self._direction, self._keeps_lse = results, direction, keeps_lse
        self._gpu = self._device.index if self._device.type == "cuda" else None
        self._adopt(selection)

    def run(self, *given: Any) -> list[Any]:
        """A forward takes the operands. A backward also takes its results, dout and dlse."""
        if self._gpu is not None and self._gpu != current_gpu():
            with torch.cuda.device(self._gpu):
                return self.run(*given)
        backend, launch, allocators = self._launch
        results: list[Any] = [None] * len(self._results)
        for place, allocate in allocators:
            results[place] = allocate()
        try:
            launch(*given, results)
        except PlanError as error:
            problem = self.selection.problem
            self._adopt(choose_again(problem, self._device, self._settings, backend, error))
            return self.run(*given)
        if self.after_run:
            self.after_run(given[0], backend)
        return results

    def report(self, record: Record, operands: Tensors) -> None:
        record.selection, record.key_length = self.selection, None
        if self.serves_like_lengths:
            record.key_length = operands[_KEYS].shape[self.options.key_axis()]

    def _adopt(self, selection: Selection) -> None:
        # Kernels are spared sizes of 0, but even an empty problem has rows to fill and a sink.
        name = "unfused" if selection.problem.is_empty else selection.backend
        problem = as_given_to(BACKENDS[name], selection.problem, describe(self._device))
        if problem.e4m3 == selection.problem.e4m3:
            passes = PLANNERS[name](problem, self.options, self._device)
        else:
            separate = self.options._replace(packing="", heads_first=False)
            passes = Widening(PLANNERS[name](problem, separate, self._device), self.options)
        specs = self._results
        if name == "flash" and not self._keeps_lse:  # the other backends need it for themselves
            specs = Results._make(specs)._replace(lse=None, lse_residual=None)
        allocators = [(at, _allocator(spec, self._device)) for at, spec in enumerate(specs) if spec]
        self.selection = selection
        self._launch = selection.backend, getattr(passes, self._direction), allocators


def _allocator(spec: Spec, device: torch.device) -> Callable[[], Any]:
    strides = torch.empty(spec.shape, device="meta").stride()
    return partial(ALLOCATORS[device.type], spec.shape, strides, spec.dtype)
