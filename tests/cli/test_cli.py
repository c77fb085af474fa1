"""`info`, `explain`, and the example that the README runs."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import te_attn
from harness import targets
from te_attn._cli import info, main
from te_attn._core.device import made_up_device
from te_attn._core.nvrtc import compiler

PACKAGE_PARENT = Path(te_attn.__file__).parents[1]
EXAMPLE = Path(__file__).parents[2] / "docs/examples/train_gpt.py"


def python(*arguments, cwd):
    environment = os.environ | {"PYTHONPATH": str(PACKAGE_PARENT)}
    command = [sys.executable, *arguments]
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def explain(capsys, line):
    status = main(["explain", "--json", *line.split()])
    return status, json.loads(capsys.readouterr().out)


def test_info_runs_as_a_module(tmp_path):
    facts = json.loads(python("-m", "te_attn", "info", "--json", cwd=tmp_path))
    assert facts["cpu"]["unfused"] == "available"
    assert "unfused" in facts["build"]["parts"]


def test_info_says_whether_a_gpu_has_nvrtc(monkeypatch):
    gpu = made_up_device("sm90")
    assert info._device(gpu)["NVRTC"].startswith("unavailable") != compiler.compiles_for(90)
    monkeypatch.setenv("TE_ATTN_NVRTC", "0")
    assert info._device(gpu)["NVRTC"] == "unavailable, as TE_ATTN_NVRTC=0"


def test_info_shows_our_variables_and_no_others(monkeypatch, capsys):
    monkeypatch.setenv("NVTE_FUSED_ATTN", "0")
    monkeypatch.setenv("UNRELATED", "private")
    assert main(["info"]) == 0
    output = capsys.readouterr().out
    assert "NVTE_FUSED_ATTN" in output and "private" not in output


@pytest.mark.parametrize("line", ["--arch sm75", "--arch 8.6 --head-dim 640", "--dtype fp64"])
def test_explain_falls_to_unfused_with_reasons(capsys, line):
    status, answer = explain(capsys, line)
    assert (status, answer["backend"]) == (0, "unfused")
    assert all(reasons for name, reasons in answer["refusals"].items() if name != "unfused")


@pytest.mark.parametrize(
    ("line", "flash", "fused"),
    [
        ("--arch sm90", [], []),
        ("--arch sm90 --dtype fp32 --head-dim 20", [], ["bfloat16", "multiple of 8"]),
        ("--arch sm86 --head-dim 640", ["up to 512"], ["up to 128"]),
        ("--arch sm86 --format thd --deterministic", [], ["nondeterministic", "bshd"]),
        ("--arch sm75", ["sm80"], ["sm80"]),
        ("--arch cpu", [], ["bfloat16", "sm80"]),
    ],
)
def test_explain_says_what_would_unlock_a_backend(capsys, line, flash, fused):
    unlock = explain(capsys, line)[1]["unlock"]
    for name, words in (("flash", flash), ("fused", fused), ("unfused", [])):
        assert all(word in advice for word, advice in zip(words, unlock[name], strict=True))


def test_explain_reads_the_environment(monkeypatch, capsys):
    monkeypatch.setenv("NVTE_UNFUSED_ATTN", "0")
    status, answer = explain(capsys, "--arch sm75")
    assert (status, answer["backend"]) == (1, None)
    assert answer["refusals"]["unfused"] == ["NVTE_UNFUSED_ATTN=0"]
    assert answer["unlock"]["unfused"] == ["unset NVTE_UNFUSED_ATTN"]


@pytest.mark.parametrize("line", ["--arch gpu", "--dtype int8", "--seq-len 0", "--backend fast"])
def test_explain_names_a_bad_value(capsys, line):
    with pytest.raises(SystemExit, match="2"):
        explain(capsys, line)
    assert repr(line.split()[1]) in capsys.readouterr().err


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_example_learns_alike_on_every_backend(tmp_path, device):
    options = f"--device {device} --steps 16 --context 64 --batch 4 --layers 1 --heads 1"
    output = python(str(EXAMPLE), *options.split(), cwd=tmp_path)
    rows = [line.split() for line in output.split("tokens/s\n")[1].splitlines()]
    first, last = ([float(row[column]) for row in rows] for column in (1, -2))
    assert len(rows) == output.count("can run") + 1
    assert max(last) < min(first) - 0.5
    assert max(last) - min(last) < 0.05


@targets.on([targets.SM90])
def test_the_ranking_is_measured_on_hopper(target, tmp_path):
    target.require()
    script = """
from te_attn._cli import main, tune
rows = tune.ranking_rows()[14:16]
tune.ranking_rows = lambda: rows
main(["tune", "--ranking", "ranking.json"])
"""
    python("-c", script, cwd=tmp_path)
    table = json.loads((tmp_path / "ranking.json").read_text())["microseconds"]
    assert len(table) == 2 and all(min(row[4:]) > 0 for row in table)


@pytest.mark.parametrize("command", ["tune", "bench", "explain"])
def test_a_packed_shape_may_have_an_arbitrary_mask(command, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TE_ATTN_CACHE_DIR", str(tmp_path))
    shape = "--format thd --mask arbitrary --seq-len 40 --heads 2 --head-dim 16"
    device = ["--arch" if command == "explain" else "--device", "cpu"]
    assert main([command, *device, *shape.split()]) == 0
    assert "flash" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"explain --head-dim {'9' * 400}", "up to 2147483647"),
        (f"bench --window {10**30}", "--window must be"),
        ("explain --softcap nan", "softcap is nan"),
        ("explain --format thd --batch 2000000000", "--batch is at most"),
        ("tune --device cpu --seq-len 2000000000", "GiB"),
        ("bench --device cpu --seq-len 9000000 --heads 1 --head-dim 1 --mask arbitrary", "GiB"),
        ("bench cpu --threads 2000000000", "--threads is at most"),
    ],
    ids=lambda text: text[:40],
)
def test_an_absurd_size_is_explained(line, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(line.split())
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("time", ["9" * 400, "[" * 100_000, '"fast"'], ids=["huge", "deep", "text"])
def test_impossible_saved_results_are_explained(time, tmp_path, capsys):
    cell = (
        f'"row": "a", "group": "b", "mode": "train", "contestant": "auto", "microseconds": {time}'
    )
    path = tmp_path / "run.json"
    path.write_text(f'{{"format": 1, "machine": {{"device": "x"}}, "measurements": [{{{cell}}}]}}')
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "--load", str(path)])
    assert "does not hold results" in capsys.readouterr().err
