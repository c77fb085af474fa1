"""Times the eligible backends on a call's own inputs, at the first sight of its bucket."""

from __future__ import annotations

import threading

import torch

from te_attn import _extension
from te_attn._backends import BACKENDS
from te_attn._backends.base import Gradients, Inputs, Outputs, PlanError
from te_attn._problem import Problem
from te_attn._selection import Selection, Settings, choose, ranking, revise, tuning
from te_attn._selection.settings import SWITCHES, in_backward
from te_attn._selection.traits import count_scores
from te_attn._timing import device_time

_MOST_UNFUSED_SCORES = 1 << 24  # beyond this it never wins, and is slow to time
_ROUNDS, _CALLS = 2, 3

_lock = threading.Lock()  # two threads' timings would disturb each other


def tuned_choice(
    selection: Selection, inputs: Inputs, outputs: Outputs, settings: Settings
) -> Selection:
    """The choice after tuning, which scribbles on `outputs` and draws no random number."""
    problem, device = selection.problem, inputs.q.device
    if not is_open(selection):
        return selection
    if in_backward() or (inputs.q.is_cuda and torch.cuda.is_current_stream_capturing()):
        return selection
    description, names = _extension.describe(device), _candidates(problem, selection.eligible)
    with _lock:
        known = tuning.recall(problem, description, reread=True)
        if not ranking.covers(known, names):
            timings = _time_all(names, problem, inputs, outputs)
            tuning.store(problem, description, {**known, **timings})
        revise()
    return choose(problem, device, settings)


def is_open(selection: Selection) -> bool:
    """Whether timings could change the choice, and there are none yet."""
    problem, eligible = selection.problem, selection.eligible
    if selection.reason.startswith(ranking.TUNED):
        return False
    if problem.deterministic or problem.is_empty or eligible[0] not in SWITCHES:
        return False
    names = _candidates(problem, eligible)
    return len(names) > 1 and not ranking.fixed_order(problem, names)


def _candidates(problem: Problem, eligible: tuple[str, ...]) -> list[str]:
    is_small = count_scores(problem) <= _MOST_UNFUSED_SCORES
    return [name for name in eligible if name != "unfused" or is_small]


def _time_all(
    names: list[str], problem: Problem, inputs: Inputs, outputs: Outputs
) -> ranking.Timings:
    rounds = [
        {name: _time(name, problem, inputs, outputs) for name in names} for _ in range(_ROUNDS)
    ]
    return {
        name: min(filter(None, (times[name] for times in rounds)), default=None) for name in names
    }


def _time(name: str, problem: Problem, inputs: Inputs, outputs: Outputs) -> float | None:
    backend = BACKENDS[name]

    def call() -> None:
        backend.forward(problem, inputs, outputs)
        if gradients:
            backend.backward(problem, inputs, outputs, outputs.out, None, gradients)

    try:
        gradients = _scratch_gradients(problem, inputs) if problem.needs_grad else None
        with torch.no_grad():
            call()  # builds plans and loads kernels
            return device_time(call, inputs.q.device, _CALLS)
    except (PlanError, torch.OutOfMemoryError):
        return None


def _scratch_gradients(problem: Problem, inputs: Inputs) -> Gradients:
    bias = inputs.bias if problem.needs_bias_grad else None
    dq, dk, dv = (tensor.new_empty(tensor.shape) for tensor in inputs[:3])
    dbias, dsink = (None if x is None else x.new_empty(x.shape) for x in (bias, inputs.sink))
    return Gradients(dq, dk, dv, dbias, dsink)
