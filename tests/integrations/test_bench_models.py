"""The script that times whole models runs each of them both ways."""

import runpy
from pathlib import Path

import pytest

SCRIPT = runpy.run_path(str(Path(__file__).parents[2] / "scripts/bench_models.py"))


@pytest.mark.parametrize("name", SCRIPT["MODELS"])
def test_only_the_te_attn_step_runs_te_attn(name, problems):
    steps = SCRIPT["MODELS"][name](True)
    steps.sdpa()
    assert not problems
    *_, difference, _ = SCRIPT["compare"](steps, 0).split(" | ")
    assert problems and float(difference) < (1e-4 if SCRIPT["DEVICE"].type == "cpu" else 3e-2)
