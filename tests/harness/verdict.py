"""Runs a case on a target and judges the results."""

import pytest

import te_attn
from harness import watchdog
from harness.call import Call
from harness.data import make_data
from harness.dropout import recover_keep
from harness.error_rule import violations
from harness.poison import poisoned_memory


def run(case, target, data=None, attention=te_attn.attention):
    """The target's results, named and shaped as the reference's."""
    with target.active(case.deterministic, case.backward), watchdog.watching(case):
        call = Call(case, data or make_data(case, target.device))
        with poisoned_memory(target.device):
            results = call.raw(attention)
        return call.densify(results)


def failure(case, target, data=None, attention=te_attn.attention):
    """One line that says what went wrong, or an empty string. A refusal is raised."""
    target.require()
    data = data or make_data(case, target.device)
    try:
        with watchdog.watching(case):
            results = run(case, target, data, attention)
            with target.active(case.deterministic):
                keep = recover_keep(case, data, target.backend, attention) if case.dropout else None
            complaint = violations(case, data, results, keep)
    except te_attn.NoBackendError:
        raise
    except Exception as error:
        if not target.is_gpu:  # on a GPU the other cases are worth more than a traceback
            raise
        watchdog.end_if_gpu_is_lost(f"{target.name} {case}")
        complaint = f"{type(error).__name__}: {str(error).strip()[:200].splitlines()[:1]}"
    return complaint and f"{target.name} {case}: {complaint}"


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


def report(failures, most=3):
    failures = [line for line in failures if line]
    if failures:
        more = [f"and {len(failures) - most} more"] if len(failures) > most else []
        pytest.fail("\n".join(failures[:most] + more), pytrace=False)
