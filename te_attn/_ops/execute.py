"""Selects a backend and runs it. Every kind of call ends up here."""

from __future__ import annotations

from functools import lru_cache

import torch
from torch import Tensor

from te_attn import _extension
from te_attn._backends import BACKENDS
from te_attn._backends.base import Backend, Gradients, Inputs, Outputs, PlanError, Repeat
from te_attn._ops import replay
from te_attn._ops.autotune import is_open, tuned_choice
from te_attn._ops.describe import describe_problem
from te_attn._ops.supplies import with_slopes
from te_attn._ops.value_check import check_values
from te_attn._options import Options
from te_attn._problem import Problem
from te_attn._selection import Selection, Settings, choose, choose_again, current_settings, select
from te_attn._selection.settings import in_backward


def run_forward(
    inputs: Inputs, options: Options, outputs: Outputs, needs_grad: bool, needs_bias_grad: bool
) -> tuple[Selection, Repeat | None]:
    """Fill `outputs` from canonical inputs. There is a `Repeat` if a launch was all it took."""
    device = inputs.q.device
    if _is_not_current(inputs.q):
        with torch.cuda.device(device):
            return run_forward(inputs, options, outputs, needs_grad, needs_bias_grad)[0], None

    settings = current_settings(options.backend)
    problem = describe_problem(inputs, options, needs_grad, needs_bias_grad, settings)
    if settings.check_values:
        check_values(problem, inputs)
    if is_rerun := options.dropout and in_backward():
        settings = settings._replace(forced=replay.recall(inputs, options) or settings.forced)
    inputs = with_slopes(inputs, options)
    selection = choose(problem, device, settings)
    if settings.autotune and not settings.forced:
        selection = tuned_choice(selection, inputs, outputs, settings)
    while True:
        try:
            runner = _runner(selection.backend, problem)
            known = _known_to(runner, inputs, outputs)
            if known is not outputs and outputs.lse_residual is not None:
                outputs.lse_residual.zero_()
            repeat = runner.forward(problem, inputs, known)
            break
        except PlanError as error:
            selection = choose_again(problem, device, settings, selection.backend, error)
    if options.dropout:
        replay.remember(inputs, options, selection.backend)
    awaits_tuning = settings.autotune and not settings.forced and is_open(selection)
    is_shard = inputs.q_rows.offsets is not None  # its problem depends on more than its form
    does_more = is_rerun or settings.check_values or awaits_tuning or is_shard
    return selection, None if does_more else repeat


def run_backward(
    backend: str,
    problem: Problem,
    inputs: Inputs,
    options: Options,
    outputs: Outputs,
    dout: Tensor,
    dlse: Tensor | None,
    gradients: Gradients,
) -> Repeat | None:
    """Fill `gradients` from canonical inputs, on the forward's backend if it can."""
    device = inputs.q.device
    if _is_not_current(inputs.q):
        with torch.cuda.device(device):
            run_backward(backend, problem, inputs, options, outputs, dout, dlse, gradients)
        return None

    inputs = with_slopes(inputs, options)
    dlse = None if dlse is None else dlse.contiguous()
    try:
        runner = _runner(backend, problem)
        known = _known_to(runner, inputs, outputs)
        return runner.backward(problem, inputs, known, dout, dlse, gradients)
    except PlanError as error:
        settings = current_settings(options.backend)
        if problem.dropout:  # another backend would drop other scores than the forward did
            settings = settings._replace(forced=backend)
        backend = choose_again(problem, device, settings, backend, error).backend
    run_backward(backend, problem, inputs, options, outputs, dout, dlse, gradients)
    return None


@lru_cache(maxsize=1024)
def backward_backend(backend: str, problem: Problem, device: torch.device) -> str:
    """The forward's backend, unless it was chosen for inference and has no such backward."""
    settings = Settings(forced=backend if problem.dropout else None)
    selection = select(problem, _extension.describe(device), settings)
    return backend if backend in selection.eligible else selection.backend


def _runner(name: str, problem: Problem) -> Backend:
    # Kernels are spared sizes of 0, but even an empty problem has rows to fill and a sink.
    return BACKENDS["unfused" if problem.is_empty else name]


def _known_to(backend: Backend, inputs: Inputs, outputs: Outputs) -> Outputs:
    """Only our own kernels use the residual where there is no bias."""
    if inputs.bias is not None or backend.name in ("flash", "unfused"):
        return outputs
    return outputs._replace(lse_residual=None)


def _is_not_current(tensor: Tensor) -> bool:
    return tensor.is_cuda and tensor.get_device() != torch._C._cuda_getDevice()
