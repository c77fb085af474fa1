"""The benchmark: that it catches wrong results, survives failures and reports true figures."""

import json
import math
import sys
from dataclasses import replace

import pytest
import torch

import te_attn
from te_attn._bench import activations, contestants, report
from te_attn._bench.case import Case
from te_attn._bench.check import Reference, WrongResultError
from te_attn._bench.entry import Call
from te_attn._bench.results import Measurement, Results
from te_attn._bench.rows import find_rows
from te_attn._bench.runner import Session
from te_attn._cli import main

CPU = torch.device("cpu")
SMALL = ["--device", "cpu", "--seq-len", "48", "--heads", "2", "--head-dim", "16", "--rounds", "1"]


def shrink(row):
    """The same kind of problem, small enough for any machine."""
    seq_q = {1: 1, row.seq_kv: 160}.get(row.seq_q, 40)
    batch = min(row.batch, 3)
    return replace(
        row,
        batch=batch,
        seq_q=seq_q,
        seq_kv=160,
        heads=4,
        kv_heads=4 if row.heads == row.kv_heads else 2,
        lengths=(160, 17, 100)[:batch] if row.lengths else (),
        window=min(row.window, 40),
        page_size=min(row.page_size, 32),
        layers=min(row.layers, 1),
        captured_layer=None,
    )


def small_row(name):
    return shrink(find_rows([name])[0])


def run(row, names, device=CPU):
    session = Session(Results({"device": "test"}), device, rounds=1, calls=1)
    session.run(row, row.modes, names)
    return session.results.measurements


SMALL_ROWS = [
    shrink(row)
    for row in find_rows(
        ["regular", "irregular", "biases", "features", "decode", "step", "random-[01]*"]
    )
    + find_rows(["peaked", "swin", "perceiver", "speculative", "decode-mla", "host"])
]


@pytest.mark.parametrize("row", SMALL_ROWS, ids=lambda row: row.name)
def test_each_kind_of_row_passes_its_check(row):
    measurements = run(replace(row, dtype="float32"), ["auto", "sdpa", "plain"])
    assert not [m for m in measurements if m.is_fault]
    assert all(m.microseconds > 0 for m in measurements if m.contestant == "auto")


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", ["gpt3-5b", "packed-short"])
def test_gpu_peers_pass_their_check(name):
    measurements = run(small_row(name), ["auto", "fa2"], torch.device("cuda"))
    assert [(m.status, m.note) for m in measurements if not m.microseconds] == []


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["peaked", "swin", "speculative", "decode-mla", "fp32-bert"])
def test_torchs_kernels_pass_their_check_or_refuse(name):
    measurements = run(small_row(name), ["efficient", "fa2", "cudnn"], torch.device("cuda"))
    assert [(m.contestant, m.note) for m in measurements if m.is_fault] == []
    assert all(m.microseconds for m in measurements if m.contestant == "efficient")


@pytest.mark.parametrize("name", ["mistral-window", "packed-docs", "alibi", "gpt-oss-sink"])
def test_no_backend_of_ours_stands_in_for_a_peer(name, monkeypatch):
    monkeypatch.setattr(contestants, "DotProductAttention", None)
    measurements = run(small_row(name), set(contestants.PEERS) - {"flex"})
    assert {m.status for m in measurements if m.contestant == "cudnn"} == {"refused"}
    assert not [m for m in measurements if m.is_fault]


def test_a_seed_draws_its_own_field_rows():
    first, again, other = (find_rows(["field-random"], seed) for seed in (7, 7, 8))
    assert first == again
    assert not {row.name for row in first} & {row.name for row in other}
    for row in (row for seed in range(50) for row in find_rows(["field-random"], seed)):
        assert row.heads % row.kv_heads == 0
        assert row.batch * max(row.seq_q, row.seq_kv) * row.heads * row.head_qk < 2**32


def test_the_selector_is_judged_on_the_kinds_of_the_field_rows():
    rows = find_rows(["random"])
    assert any(row.seq_kv < 64 for row in rows)
    assert any(100 * row.seq_q < row.seq_kv for row in rows)
    assert any(row.head_qk % 16 for row in rows)
    assert any(row.query_gain > 1 for row in rows)


@pytest.fixture
def no_model(tmp_path, monkeypatch):
    monkeypatch.setenv("TE_ATTN_CACHE_DIR", str(tmp_path))
    monkeypatch.setitem(sys.modules, "transformers", None)
    activations._capture.cache_clear()


def test_real_rows_are_skipped_with_a_reason_without_the_model(no_model, capsys):
    assert main(["bench", "real-late", "--device", "cpu", "-c", "auto"]) == 0
    assert "auto skipped: needs transformers and the model" in capsys.readouterr().out


def test_captured_activations_are_kept_and_fill_every_sequence(no_model, monkeypatch):
    qkv = [torch.randn(160, heads, 64).bfloat16() for heads in (4, 2, 2)]
    with monkeypatch.context() as patch:
        patch.setattr(activations, "_capture", lambda: {2: qkv})
        activations.activations(2)
    case = Case(replace(small_row("real-early"), captured_layer=2), CPU)
    for batch, captured in zip((case.q, case.k, case.v), qkv, strict=True):
        assert torch.equal(batch, captured.expand(3, -1, -1, -1))


@pytest.mark.hub
def test_the_model_gives_activations_of_the_real_rows_sizes(tmp_path, monkeypatch):
    monkeypatch.setenv("TE_ATTN_CACHE_DIR", str(tmp_path))
    (row,) = find_rows(["real-late"])
    try:
        case = Case(replace(row, batch=1), CPU)
    except activations.NoActivationsError as error:
        pytest.skip(str(error))
    assert case.q.shape == (1, row.seq_q, row.heads, row.head_qk)
    assert case.k.shape == case.v.shape == (1, row.seq_kv, row.kv_heads, row.head_qk)


def test_rows_are_measured_once_each_by_several_processes(tmp_path, monkeypatch):
    rows = [small_row(name) for name in ("gpt3-5b", "swin", "speculative")]
    monkeypatch.setattr("te_attn._cli.targets.find_rows", lambda *_: rows)
    monkeypatch.setattr(Session, "run", None)  # in this process alone
    path = tmp_path / "run.json"
    main(["bench", "--device", "cpu", "-c", "auto,sdpa", "--jobs", "2", "--json", str(path)])
    measurements = Results.load(path).measurements
    assert sorted((m.row, m.mode, m.contestant) for m in measurements) == sorted(
        (row.name, mode, name) for row in rows for mode in row.modes for name in ("auto", "sdpa")
    )
    assert all(len(m.rounds) == 3 for m in measurements)


@pytest.mark.parametrize("row", SMALL_ROWS, ids=lambda row: row.name)
def test_a_workload_knows_its_problem(row, monkeypatch):
    seen = []
    backend = te_attn._torch.backends.UnfusedBackend
    monkeypatch.setattr(backend, "forward", lambda _, problem, *rest: seen.append(problem))
    case = Case(row, CPU)
    call = Call(case, contestants.ours("unfused", case), train=False)
    with call.context():
        call()
    first = replace(row, seq_kv=1) if row.growing_keys else row
    assert seen == [replace(first.problem(train=False), deterministic=False)]


@pytest.mark.parametrize("name", ["gpt3-5b", "mistral-window", "bert-padded", "block-mask"])
def test_flops_count_the_visible_scores(name):
    row = small_row(name)
    case = Case(row, CPU)
    visible = sum(
        int(case.visible(torch.arange(length)[:, None], torch.arange(length)).sum())
        for length in row.lengths or [row.seq_q] * row.batch
    )
    assert case.flops("forward") == 4 * row.head_qk * row.heads * visible
    assert case.flops("train") == 3.5 * case.flops("forward")


def results_of(case):
    return Call(case, contestants.ours("unfused", case), train=True).results()


@pytest.mark.parametrize("name", ["out", "dq", "dk", "dv", "dbias"])
@pytest.mark.parametrize("factor", [1.05, math.nan])
def test_the_check_catches_a_wrong_tensor(name, factor):
    case = Case(small_row("t5-bias"), CPU)
    results = results_of(case)
    reference = Reference(case, with_gradients=True)
    assert reference.verify(results) < 0.01
    with pytest.raises(WrongResultError, match=f"^{name} "):
        reference.verify(results | {name: results[name] * factor})


def test_the_check_catches_dropout_that_is_skipped_or_not_rescaled():
    row = small_row("gpt2-dropout")
    case = Case(row, CPU)
    reference = Reference(case, with_gradients=False)
    skipped = results_of(Case(replace(row, dropout=0.0), CPU))["out"]
    for out in (skipped, results_of(case)["out"] * (1 - row.dropout)):
        with pytest.raises(WrongResultError, match="dropout"):
            reference.verify({"out": out})


def test_a_bad_contestant_is_reported_and_the_rest_are_timed(monkeypatch, capsys):
    def wrong(case):
        return contestants.peers.sdpa(case)._replace(attend=lambda q, k, v: q + k + v)

    monkeypatch.setitem(contestants.CONTESTANTS, "plain", wrong)
    monkeypatch.setitem(contestants.CONTESTANTS, "flex", lambda case: 1 / 0)
    assert main(["bench", *SMALL, "-c", "plain,flex,fa2,unfused,sdpa"]) == 1
    output = capsys.readouterr().out
    for expected in ("WRONG", "ZeroDivisionError", "fa2 refused: needs a GPU", "unfused vs sdpa"):
        assert expected in output


def test_a_lost_device_restarts_the_run_where_it_stopped(monkeypatch, tmp_path):
    faults = [None, RuntimeError("illegal memory access")]

    def synchronize(device):
        if faults and (fault := faults.pop(0)):
            raise fault

    def execv(program, command):
        raise SystemExit(main(command[3:]))

    monkeypatch.setattr("te_attn._bench.runner.synchronize", synchronize)
    monkeypatch.setattr("os.execv", execv)
    path = tmp_path / "run.json"
    with pytest.raises(SystemExit, match="1"):
        main(["bench", *SMALL, "-c", "sdpa,unfused", "--json", str(path)])
    assert {(m.mode, m.contestant): m.status for m in Results.load(path).measurements} == {
        ("forward", "sdpa"): "ok",
        ("forward", "unfused"): "crashed",
        ("train", "sdpa"): "ok",
        ("train", "unfused"): "ok",
    }


def test_saved_results_are_shown_again_and_plotted(tmp_path, capsys):
    path, plot = str(tmp_path / "run.json"), tmp_path / "run.png"
    assert main(["bench", *SMALL, "-c", "unfused,sdpa", "--json", path]) == 0
    first = capsys.readouterr().out
    assert main(["bench", "--load", path, "--plot", str(plot)]) == 0
    assert capsys.readouterr().out == first
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_ratios_are_geometric_means_over_shared_rows():
    times = {
        "a": {"flash": 100, "cudnn": 200, "fa2": 400},
        "b": {"flash": 100, "cudnn": 200, "fa2": 50},
        "c": {"flash": 100, "cudnn": 200},
    }
    measurements = [
        Measurement(row=row, group="g", mode="train", contestant=name, microseconds=time)
        for row, by_name in times.items()
        for name, time in by_name.items()
    ]
    text = report.render(Results({"device": "test"}, measurements=measurements), markdown=True)
    cells = [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines()]
    assert ["geometric mean", "100", "200", "–", ""] in cells
    assert ["flash vs fa2", "1.414 (0.50, 2)"] in cells
    assert ["flash vs best peer", "1.260 (0.50, 3)"] in cells


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nothing"], "no row matches 'nothing'"),
        (["-c", "flush"], "'flush' is not one of"),
        (["cpu", "--batch", "1"], "not both"),
        (["--heads", "6", "--kv-heads", "4"], "must divide"),
        (["--json", "missing/run.json"], "cannot write"),
        (["--load", __file__], "does not hold results"),
    ],
)
def test_bad_arguments_are_explained(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", *arguments])
    assert message in capsys.readouterr().err


def test_json_is_flat_and_names_the_machine(tmp_path):
    path = tmp_path / "run.json"
    main(["bench", *SMALL, "-c", "sdpa", "--mode", "forward", "--json", str(path)])
    data = json.loads(path.read_text())
    assert data["machine"]["torch"] == torch.__version__
    assert [item["status"] for item in data["measurements"]] == ["ok"]
