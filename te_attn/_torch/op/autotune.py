"""Times the eligible backends on a call's own inputs, at the first sight of its bucket."""

from __future__ import annotations

import threading
from dataclasses import replace

import torch

from te_attn._core.operands import Operands, Results
from te_attn._core.options import Options
from te_attn._core.problem import FIRST_FEATURES, Problem
from te_attn._core.selection import ranking
from te_attn._core.selection.selector import NoBackendError, Selection
from te_attn._core.selection.settings import SWITCHES, Settings
from te_attn._core.selection.traits import count_scores
from te_attn._torch import devices
from te_attn._torch.internals import in_backward
from te_attn._torch.op import layout
from te_attn._torch.op.plan import Plan
from te_attn._torch.selection import tuning
from te_attn._torch.selection.choices import choose, revise
from te_attn._torch.timing import device_time

_MOST_UNFUSED_SCORES = 1 << 24  # beyond this it never wins, and is slow to time
_ROUNDS, _CALLS = 2, 3

_lock = threading.Lock()  # two threads' timings would disturb each other


def tuned_choice(
    selection: Selection, operands: Operands, options: Options, settings: Settings
) -> Selection:
    """The choice after tuning. It reuses the call's seed, so the generator does not advance."""
    problem, device = selection.problem, operands.q.device
    is_capturing = operands.q.is_cuda and torch.cuda.is_current_stream_capturing()
    if not awaits_tuning(selection) or in_backward() or is_capturing:
        return selection
    description, names = devices.describe(device), _candidates(problem, selection.eligible)
    with _lock:
        known = tuning.recall(problem, description, reread=True)
        if not ranking.covers(known, names):
            timings = dict(known) | dict.fromkeys(names)
            for name in names * _ROUNDS:
                time = _time(replace(selection, backend=name), operands, options)
                timings[name] = min(filter(None, (timings[name], time)), default=None)
            tuning.store(problem, description, timings)
        revise()
    return choose(problem, device, settings)


def awaits_tuning(selection: Selection) -> bool:
    """Whether timings could change the choice, and there are none yet."""
    problem, eligible = selection.problem, selection.eligible
    if selection.reason.startswith(ranking.TUNED):
        return False
    if problem.deterministic or problem.is_empty or eligible[0] not in SWITCHES:
        return False
    if problem.fp8 or problem.features - FIRST_FEATURES:  # a bucket does not tell these apart
        return False
    names = _candidates(problem, eligible)
    return len(names) > 1 and not ranking.fixed_order(problem, names)


def _candidates(problem: Problem, eligible: tuple[str, ...]) -> list[str]:
    is_small = count_scores(problem) <= _MOST_UNFUSED_SCORES
    return [name for name in eligible if name != "unfused" or is_small]


def _time(choice: Selection, operands: Operands, options: Options) -> float | None:
    problem, device = choice.problem, operands.q.device
    setting = choice, options, Settings(forced=choice.backend), device
    results = layout.result_specs(layout.canonical(operands, options), options, problem.needs_grad)
    forward = Plan(setting, results, "forward")
    gradients = layout.gradient_specs(operands, options, problem.needs_bias_grad)
    backward = Plan(setting, gradients, "backward")

    def call() -> None:
        outputs = Results._make(forward.run(operands))
        if problem.needs_grad:
            backward.run(operands, outputs, outputs.out, None)

    try:
        with torch.no_grad(), torch.cuda.device_of(operands.q):
            call()  # builds plans and loads kernels
            return device_time(call, device, _CALLS)
    except (NoBackendError, torch.OutOfMemoryError):
        return None
