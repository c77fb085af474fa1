"""The ranking, autotuning, and the cache of timings."""

import json
import multiprocessing
import re
import time
import warnings
from dataclasses import replace

import pytest
import torch

import te_attn
from harness.intercept import before_pass
from te_attn._bench import ranking as ranking_bench
from te_attn._bench.ranking import ranking_rows, time_rows
from te_attn._bench.rows import find_rows
from te_attn._cli import main, tune
from te_attn._core.capabilities import PlanError
from te_attn._core.device import made_up_device
from te_attn._core.selection import measured, ranking
from te_attn._core.selection.traits import Traits
from te_attn._torch import devices
from te_attn._torch.op import autotune
from te_attn._torch.selection import choices, tuning

ALL = ["flash", "fused", "unfused"]
HOPPER = made_up_device("sm90")
CPU = devices.describe(torch.device("cpu"))
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TE_ATTN_CACHE_DIR", str(tmp_path / "cache"))
    choices.reset()
    yield tmp_path / "cache"
    choices.reset()


def problem_of(name, train=True, **changes):
    return replace(find_rows([name])[0], **changes).problem(train)


def made_up_times(row):
    """Fused wins the long d=256 forwards, a bias halves its speed, and softcap favours it."""
    fused = 100 * (2 if "bias" in row.features else 1) * (0.7 if row.softcap else 1)
    return [
        100,
        fused * (0.9 if row.head_qk == 256 and row.seq_kv > 512 else 1.2),
        100,
        fused * 1.2,
    ]


@pytest.fixture
def made_up_ranking(tmp_path, monkeypatch):
    monkeypatch.setattr(tune, "time_rows", lambda rows, _: (HOPPER, [*map(made_up_times, rows)]))
    assert main(["tune", "--ranking", str(tmp_path / "ranking.json")]) == 0
    monkeypatch.setattr(measured, "HOPPER_TIMINGS", tmp_path / "ranking.json")


@pytest.mark.parametrize(
    ("train", "changes", "speedup"),
    [
        (False, {}, 0.9),
        (True, {}, 1.2),
        (False, {"head_qk": 200, "head_v": 200, "seq_q": 25600, "seq_kv": 25600}, 0.9),
        (False, {"seq_q": 256, "seq_kv": 256}, 1.2),
        (False, {"head_qk": 72, "head_v": 72, "bias_type": "pre_scale_bias"}, 2.4),
        (True, {"softcap": 30.0}, 0.84),
        (True, {"softcap": 30.0, "bias_type": "post_scale_bias", "kv_heads": 2}, 1.68),
    ],
)
def test_hopper_follows_the_measurements(made_up_ranking, train, changes, speedup):
    order, reason = ranking.rank(problem_of("d256-s4k-causal", train, **changes), HOPPER, ALL)
    assert (order[0], order[-1]) == ("flash" if speedup > 1 else "fused", "unfused")
    assert float(re.search(r"([\d.]+)×", reason)[1]) == pytest.approx(speedup, rel=0.04)


def test_the_ranking_times_each_feature_alone_and_none_of_the_random_problems():
    timed = [Traits.of(row.problem(True)) for row in ranking_rows()]
    held_out = [Traits.of(row.problem(True)) for row in find_rows(["random"])]
    features = {name for traits in timed for name in traits.features}
    assert all(len(set(traits.features) - {"causal"}) <= 1 for traits in timed)
    assert all(set(traits.features) <= features and traits not in timed for traits in held_out)


@pytest.mark.skipif(torch.cuda.is_available(), reason="a process that has used CUDA cannot fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_ranking_rows_are_timed_in_turns_and_only_on_hopper(monkeypatch):
    rows = [replace(row, batch=1, heads=1, kv_heads=1) for row in ranking_rows()[:2] * 2]
    with pytest.raises(ValueError, match="Hopper"):
        time_rows(rows, processes=2)
    monkeypatch.setattr(ranking_bench, "_hopper", lambda: torch.device("cpu"))
    _, times = time_rows(rows, processes=2)
    assert [[bool(time) for time in row] for row in times] == [[True, False, True, False]] * 4


@pytest.mark.parametrize(
    ("changes", "first"),
    [
        ({}, "fused"),
        ({"window": 512}, "fused"),
        ({"seq_q": 4000, "seq_kv": 4000}, "flash"),
        ({"window": 512, "kv_heads": 8}, "flash"),
    ],
)
def test_odd_lengths_and_combined_features_widen_a_tie(monkeypatch, changes, first):
    monkeypatch.setattr(measured.Model, "speedup", lambda *_: 0.96)
    assert ranking.rank(problem_of("gpt3-5b", **changes), HOPPER, ALL)[0][0] == first


def test_the_shipped_timings_are_those_of_the_ranking_rows():
    timings = json.loads(measured.HOPPER_TIMINGS.read_text())
    shipped = [Traits(*row[:3], tuple(row[3].split())) for row in timings["microseconds"]]
    assert shipped == [Traits.of(row.problem(True)) for row in ranking_rows()]
    assert timings["device"] in ranking.rank(problem_of("llama3-8b"), HOPPER, ALL)[1]


def test_a_tiny_call_goes_to_flash():
    order, reason = ranking.rank(problem_of("small-call"), made_up_device("sm100"), ALL)
    assert order[0] == "flash" and "bound by the host" in reason


@pytest.mark.parametrize(
    ("arch", "first"),
    [("sm80", "flash"), ("sm89", "flash"), ("sm100", "fused"), ("sm121", "flash")],
)
def test_other_architectures_say_that_they_are_unmeasured(made_up_ranking, arch, first):
    order, reason = ranking.rank(problem_of("d256-s4k-full", False), made_up_device(arch), ALL)
    assert order[0] == first and "unmeasured" in reason


@pytest.mark.parametrize(
    "problem",
    [
        problem_of("decode-b1", train=False),
        problem_of("decode-b32-paged", train=False, seq_q=64),
        replace(problem_of("bert-padded"), padding="mask"),
    ],
)
def test_changing_lengths_go_to_flash_whatever_the_timings(problem):
    order, reason = ranking.rank(problem, made_up_device("sm100"), ALL, {"flash": 9, "fused": 1})
    assert order[0] == "flash" and "change from call to call" in reason


def test_timings_that_miss_a_backend_are_not_used():
    order, reason = ranking.rank(problem_of("mla"), made_up_device("sm80"), ALL, {"fused": 1.0})
    assert order[0] == "flash" and "unmeasured" in reason


def attend(seq=40, device="cpu", dropout=0.0):
    """The selection, output and gradient of a small training call."""
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    q = torch.linspace(-2, 2, seq * 128, device=device).sin().view(seq, 1, 2, 64).to(dtype)
    module = te_attn.DotProductAttention(2, 64, attention_dropout=dropout)
    out = module(q.requires_grad_(), q, q)
    return module.last_selection, out, torch.autograd.grad(out.sum(), q)[0]


@pytest.fixture
def slow_flash(monkeypatch):
    """Turns autotuning on, slows flash down, and lists its calls."""
    calls = []
    before_pass(monkeypatch, "flash", "forward", lambda _: calls.append(time.sleep(0.05)))
    monkeypatch.setattr(autotune, "_ROUNDS", 1)
    monkeypatch.setenv("TE_ATTN_AUTOTUNE", "1")
    return calls


def test_a_bucket_is_timed_once_and_remembered(slow_flash, monkeypatch):
    selection, _, _ = attend(seq=40)
    assert selection.backend == "unfused" and "tuned" in selection.reason
    slow_flash.clear()
    assert attend(seq=50)[0].backend == "unfused"

    monkeypatch.delenv("TE_ATTN_AUTOTUNE")
    choices.reset()  # as in a new process
    assert attend(seq=40)[0].backend == "unfused"
    assert not slow_flash
    assert attend(seq=200)[0].backend == "flash"


def test_deterministic_calls_are_not_tuned_and_ignore_the_cache(slow_flash, monkeypatch):
    attend()
    slow_flash.clear()
    monkeypatch.setenv("NVTE_ALLOW_NONDETERMINISTIC_ALGO", "0")
    assert attend()[0].backend == "flash"
    assert len(slow_flash) == 1


def test_forced_calls_are_not_tuned(slow_flash, cache):
    with te_attn.use_backend("flash"):
        attend()
    assert len(slow_flash) == 1 and not cache.exists()


@pytest.mark.parametrize("device", DEVICES)
def test_tuning_changes_neither_results_nor_random_state(device, monkeypatch):
    seq, dropout = (768, 0.0) if device == "cuda" else (40, 0.25)  # so no rule settles the choice
    monkeypatch.setenv("TE_ATTN_AUTOTUNE", "1")
    torch.manual_seed(0)
    selection, *tuned = attend(seq, device, dropout)
    tuned.append(torch.rand(4, device=device))
    assert "tuned" in selection.reason

    torch.manual_seed(0)
    with te_attn.use_backend(selection.backend):
        _, *plain = attend(seq, device, dropout)
    torch.testing.assert_close(tuned, [*plain, torch.rand(4, device=device)])


@pytest.mark.gpu
def test_nothing_is_tuned_under_graph_capture(monkeypatch, cache):
    q = torch.randn(1024, 1, 2, 64, device="cuda", dtype=torch.bfloat16)
    expected = te_attn.attention(q, q, q)
    monkeypatch.setenv("TE_ATTN_AUTOTUNE", "1")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = te_attn.attention(q, q, q)
    graph.replay()
    assert torch.equal(out, expected) and not cache.exists()


def test_a_backend_that_cannot_plan_loses_the_tuning(monkeypatch):
    def fail(*_):
        raise PlanError("no plan")

    before_pass(monkeypatch, "flash", "backward", fail)
    monkeypatch.setenv("TE_ATTN_AUTOTUNE", "1")
    assert attend()[0].backend == "unfused"


@pytest.mark.parametrize("text", ["", '{"bucket": "tr', "[]", '{"microseconds": {"flash": "x"}}'])
def test_a_damaged_file_is_ignored_with_a_warning_then_replaced(cache, monkeypatch, text):
    tuning.store(attend()[0].problem, CPU, {"flash": 2.0, "unfused": 1.0})
    (path,) = cache.rglob("*.json")
    path.write_text(text)
    choices.reset()
    with pytest.warns(UserWarning, match="damaged tuning file"):
        assert attend()[0].backend == "flash"
        monkeypatch.setenv("TE_ATTN_AUTOTUNE", "1")
        attend()
    assert json.loads(path.read_text())["microseconds"].keys() == {"flash", "unfused"}


@pytest.mark.parametrize(
    "timing",
    ["9" * 400, "[" * 100_000, "true", "Infinity"],
    ids=["huge", "deep", "flag", "endless"],
)
def test_an_impossible_timing_is_ignored_with_a_warning(cache, timing):
    tuning.store(attend()[0].problem, CPU, {"flash": 2.0, "unfused": 1.0})
    (path,) = cache.rglob("*.json")
    path.write_text(path.read_text().replace("2.0", timing))
    choices.reset()
    with pytest.warns(UserWarning, match="damaged tuning file"):
        assert attend()[0].backend == "flash"


def test_an_unwritable_cache_costs_only_a_warning(cache, monkeypatch):
    cache.write_text("a file where the folder should be")
    monkeypatch.setenv("TE_ATTN_AUTOTUNE", "1")
    with pytest.warns(UserWarning, match="cannot save"):
        assert "tuned" in attend()[0].reason


def test_the_cache_is_keyed_on_the_card_and_the_versions(monkeypatch):
    problem = problem_of("mla")
    tuning.store(problem, HOPPER, {"flash": 1.0})
    tuning.forget()
    assert tuning.recall(problem, HOPPER) == {"flash": 1.0}
    assert not tuning.recall(problem, replace(HOPPER, name="another"))
    assert not tuning.recall(problem, replace(HOPPER, cudnn_version=92000))
    monkeypatch.setattr(tuning, "__version__", "99")
    assert not tuning.recall(problem, HOPPER)


def write_and_read(rank, problems):
    warnings.simplefilter("error")
    for _ in range(30):
        for problem in (problems[rank], problems[-1]):
            tuning.store(problem, HOPPER, {"flash": rank + 1.0})
            tuning.forget()
            assert tuning.recall(problem, HOPPER)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_eight_ranks_write_at_once_and_lose_nothing():
    problems = [row.problem(True) for row in find_rows(["dense"])[:9]]
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=write_and_read, args=(rank, problems)) for rank in range(8)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(60)
    assert [process.exitcode for process in ranks] == [0] * 8
    assert [tuning.recall(p, HOPPER)["flash"] for p in problems[:8]] == list(range(1, 9))


def test_the_tune_command_fills_and_clears_the_cache(cache, capsys):
    assert main(["tune", "--device", "cpu", "--seq-len", "32", "--heads", "2"]) == 0
    assert capsys.readouterr().out.count("fastest when tuned") == 2
    assert len(list(cache.rglob("*.json"))) == 2
    assert main(["tune", "--device", "cpu", "--clear"]) == 0
    assert not list(cache.rglob("*.json"))
