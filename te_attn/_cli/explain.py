"""Say which backend a call would get, why, and what would unlock the others."""

from __future__ import annotations

import argparse
import json
from dataclasses import replace

import torch

from te_attn import _extension
from te_attn._cli import shape
from te_attn._device import Device, made_up_device
from te_attn._problem import Problem
from te_attn._selection import NoBackendError, Selection, choose, current_settings, select
from te_attn._selection.remedies import remedies
from te_attn._selection.settings import backend_name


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
    here = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    device = made_up_device(arguments.arch) if arguments.arch else _extension.describe(here)
    settings = current_settings(backend_name("--backend", arguments.backend))
    problem = _problem(arguments, device)
    problem = replace(problem, deterministic=problem.deterministic or settings.deterministic)
    answer: Selection | NoBackendError
    try:
        if arguments.arch:
            answer = select(problem, device, settings)
        else:
            answer = choose(problem, here, settings)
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
