"""Runs a case on a target and judges the results."""

import math

import pytest
import torch

import te_attn
from harness import watchdog
from harness.call import Call
from harness.data import make_data
from harness.dropout import recover_keep
from harness.error_rule import Rule
from harness.poison import poisoned_memory
from harness.switches import centres_keys

# Judging larger matrices takes over a GiB, which other processes on the GPU may need afterwards.
MANY_ELEMENTS = 2**23


def run(case, target, data=None, attention=te_attn.attention):
    """The target's results, named and shaped as the reference's."""
    with target.active(case.deterministic, case.backward), watchdog.watching(case):
        call = Call(case, data or make_data(case, target.device))
        with poisoned_memory(target.device):
            results = call.raw(attention)
        return call.densify(results)


def run_cold_and_warm(case, target, data, attention=te_attn.attention):
    """The results of a call, and of the same call at other addresses, which reuses its plan."""
    with target.active(case.deterministic, case.backward):
        first, second = Call(case, data), Call(case, data)
        with poisoned_memory(target.device):
            cold = {name: result.clone() for name, result in first(attention).items()}
            first.spoil()
        with poisoned_memory(target.device):
            return cold, second(attention)


def failure(case, target, data=None, attention=te_attn.attention, warm=None):
    """One line that says what went wrong, or an empty string. A refusal is raised.

    Unless `warm` says otherwise, `te_attn.attention` runs twice and a stand-in for it once.
    """
    warm = attention is te_attn.attention if warm is None else warm
    target.require()
    data = data or make_data(case, target.device)
    try:
        with watchdog.watching(case):
            if warm:
                results, again = run_cold_and_warm(case, target, data, attention)
            else:
                results, again = run(case, target, data, attention), None
            with target.active(case.deterministic):
                keep = recover_keep(case, data, target.backend, attention) if case.dropout else None
            rule = Rule(case, data, keep, centres_keys(target))
            complaint = rule.violations(results)
            if warm and not complaint:
                complaint = _warm_violations(case, target, rule, results, again)
    except te_attn.NoBackendError:
        raise
    except Exception as error:
        if not target.is_gpu:  # on a GPU the other cases are worth more than a traceback
            raise
        watchdog.end_if_gpu_is_lost(f"{target.name} {case}")
        complaint = f"{type(error).__name__}: {str(error).strip()[:200].splitlines()[:1]}"
    widest = max(case.seq_q, case.head_qk, case.head_v)
    if target.is_gpu and math.prod(case.shape("bhk")) * widest > MANY_ELEMENTS:
        torch.cuda.empty_cache()
    return complaint and f"{target.name} {case}: {complaint}"


def _warm_violations(case, target, rule, cold, warm):
    changed = [name for name in cold if not torch.equal(cold[name], warm[name])]
    if complaint := changed and rule.violations(warm):
        return f"when warm: {complaint}"
    if target.is_gpu and not case.deterministic:  # gradients may be summed with atomics
        changed = [name for name in changed if name in ("out", "lse", "max_logit")]
    return f"when warm: other bits in {', '.join(changed)}" if changed else ""


def check(cases, target, data=None, attention=te_attn.attention):
    """Fail the test unless the case, or each of a list, is right. Only fused may decline."""
    cases = cases if isinstance(cases, list) else [cases]
    failures, refusals = [], []
    for case in cases:
        try:
            failures.append(failure(case, target, data, attention))
        except te_attn.NoBackendError as error:
            refusals.append(refusal(case, target, error))
    if target.backend != "fused":
        failures += refusals
    report(failures)
    if len(refusals) == len(cases):
        pytest.skip(refusals[0])


def refusal(case, target, error):
    return f"{target.name} {case}: declined: {error.refusals.get(target.backend, error.refusals)}"


def report(failures, most=6):
    failures = [line for line in failures if line]
    if failures:
        more = [f"and {len(failures) - most} more"] if len(failures) > most else []
        pytest.fail("\n".join(failures[:most] + more), pytrace=False)
