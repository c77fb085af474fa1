"""The `explain` command."""

from __future__ import annotations

import argparse
import json
from collections.abc import Callable
from dataclasses import replace

from te_attn._cli import shape
from te_attn._core.device import Device, made_up_device
from te_attn._core.problem import Problem
from te_attn._core.selection.remedies import remedies
from te_attn._core.selection.selector import NoBackendError, Selection, select
from te_attn._core.selection.settings import Settings, backend_name, read_settings

Chooser = Callable[[Problem, Settings], Selection]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--arch", help="answer for a full build on, say, sm86 or cpu; default: this machine")
    add("--backend", help="force this backend")
    add("--inference", action="store_true", help="no gradients are needed")
    add("--padding-mask", action="store_true", help="padding comes as a mask, not as cu_seqlens")
    add("--max-logit", action="store_true", help="return_max_logit is set")
    add("--json", action="store_true", help="print backend, reason, refusals and unlock as JSON")
    shape.add_arguments(parser, "the call")


def run(arguments: argparse.Namespace) -> int:
    """The exit status is 1 if no backend can run the call."""
    device, choose = _made_up(arguments.arch) if arguments.arch else _this_machine()
    settings = read_settings(backend_name("--backend", arguments.backend))
    problem = _problem(arguments, device)
    problem = replace(problem, deterministic=problem.deterministic or settings.deterministic)
    answer: Selection | NoBackendError
    try:
        answer = choose(problem, settings)
    except NoBackendError as error:
        answer = error

    selection = answer if isinstance(answer, Selection) else None
    advice = {name: remedies(name, problem, device, settings) for name in answer.refusals}
    if arguments.json:
        reason = selection.reason if selection else str(answer).splitlines()[0]
        fields = {"backend": selection and selection.backend, "reason": reason}
        print(json.dumps(fields | {"refusals": answer.refusals, "unlock": advice}, indent=2))
    else:
        print(f"{_describe(problem)}, on {device.name}\n\n{answer}")
        lines = [f"To unlock {name}: {'; '.join(todo)}." for name, todo in advice.items() if todo]
        if lines:
            print("", *lines, sep="\n")
    return 0 if selection else 1


def _made_up(arch: str) -> tuple[Device, Chooser]:
    device = made_up_device(arch)
    return device, lambda problem, settings: select(problem, device, settings)


def _this_machine() -> tuple[Device, Chooser]:
    """It takes torch to describe a real device, and to find its tuning."""
    import torch

    from te_attn._torch.devices import describe
    from te_attn._torch.selection.choices import choose

    here = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    return describe(here), lambda problem, settings: choose(problem, here, settings)


def _problem(arguments: argparse.Namespace, device: Device) -> Problem:
    problem = shape.workload(arguments, device.kind == "cuda").problem(not arguments.inference)
    if arguments.padding_mask:
        if problem.padding == "none" or problem.q_format == "thd":
            raise ValueError("--padding-mask needs a padding type of --mask, and bshd or sbhd")
        problem = replace(problem, padding="mask")
    return replace(problem, returns_max_logit=arguments.max_logit)


def _describe(problem: Problem) -> str:
    return (
        f"{'Training' if problem.needs_grad else 'Inference'} in {problem.dtype}, "
        f"{problem.q_format}, {problem.mask_type}, {problem.bias_type}: {problem.batch} × "
        f"{problem.seq_q} queries over {problem.seq_kv} keys, {problem.heads}/{problem.kv_heads} "
        f"heads of {problem.head_qk}/{problem.head_v}"
    )
