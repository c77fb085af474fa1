"""Programs written against release 0.1.0 find its names, arguments, flags and variables."""

import json
import logging
from pathlib import Path

import public_interface
import pytest
import torch
import usages

import te_attn

RELEASED = json.loads((Path(__file__).parent / "0.1.0/interface.json").read_text())
# Transformer Engine's order puts softcap among these, and the tests below call them by position.
WITH_SOFTCAP = ("DotProductAttention", "DotProductAttention.forward")


def split(parameters):
    star = parameters.index("*")
    return parameters[:star], parameters[star + 1 :]


@pytest.mark.parametrize("module", RELEASED["modules"])
def test_names_and_parameters(module):
    if needed := public_interface.MODULES[module]:
        pytest.importorskip(needed)
    current = public_interface.describe_module(module)
    assert RELEASED["modules"][module].keys() <= current.keys()
    for name, released in RELEASED["modules"][module].items():
        if released is None:
            continue
        now = current[name]
        if name in WITH_SOFTCAP:
            released, now = ([p for p in each if "softcap" not in p] for each in (released, now))
        positional, keywords = split(released)
        assert now[: len(positional)] == positional, name
        assert set(keywords) <= set(now), name
        assert all("=" in added or "*" in added for added in set(now) - set(released)), name


def test_attributes():
    current = public_interface.describe_attributes()
    for name, released in RELEASED["attributes"].items():
        assert set(released) <= set(current[name]), name


def by_position(name, count, /, **changes):
    """That many of the released positional arguments: these changes, and defaults."""
    positional, _ = split(RELEASED["modules"]["te_attn"][name])
    pairs = [each.partition("=")[::2] for each in positional if each != "self"][:count]
    return [changes[key] if key in changes else eval(default) for key, default in pairs]


@pytest.mark.parametrize("flag", [False, True, 0, 1, None], ids=repr)
@pytest.mark.parametrize("count", [9, 10, 13, 22])
def test_the_constructor_by_position(count, flag):
    given = {"num_attention_heads": 4, "kv_channels": 8, "sequence_parallel": flag}
    later = {"tp_size": 2, "layer_number": 3, "softmax_scale": 0.3, "name": "last"}
    reached = dict(list(later.items())[: {9: 0, 10: 1, 13: 2, 22: 4}[count]])
    arguments = by_position("DotProductAttention", count, **given, **reached)
    for softcap in ({}, {"softcap": None}, {"softcap": 5.0}):
        keywords = {key: value for key, value in later.items() if key not in reached}
        module = te_attn.DotProductAttention(*arguments, **keywords, **softcap)
        assert module.sequence_parallel is flag
        assert module.softcap == (softcap.get("softcap") or 0)
        assert {key: getattr(module, key) for key in later} == later


@pytest.mark.parametrize("flag", [False, True, 0, 1, None], ids=repr)
@pytest.mark.parametrize("count", [15, 17, 31])
def test_forward_by_position(count, flag):
    module, (q, k, v) = usages.make_module(), usages.qkv(2, 5)
    bias = {"core_attention_bias_type": "post_scale_bias"}
    bias["core_attention_bias"] = usages.values(1, 1, 5, 5)
    given = {"query_layer": q, "key_layer": k, "value_layer": v, "checkpoint_core_attention": flag}
    arguments = by_position("DotProductAttention.forward", count, **given, **bias)
    results = module(*arguments, **(bias if count == 15 else {}))
    torch.testing.assert_close(results, module(q, k, v, **bias), rtol=0, atol=0)


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_flags(command):
    assert set(RELEASED["commands"][command]) <= set(public_interface.describe_command(command))


def test_benchmark_rows():
    assert set(RELEASED["benchmark_rows"]) <= set(public_interface.benchmark_rows())


def test_json_of_the_command_line():
    info = json.loads(public_interface.command_line("info", "--json"))
    assert info.keys() >= {"te_attn", "python", "torch", "build", "cpu", "variables"}
    arguments = ("explain", "--arch", "sm86", "--dtype", "fp64", "--json")
    answer = json.loads(public_interface.command_line(*arguments))
    assert answer.keys() >= {"backend", "reason", "refusals", "unlock"}
    assert answer["backend"] == "unfused" and answer["refusals"]["flash"]


def selection():
    module = usages.make_module()
    usages.use_module(module)
    return module.last_selection


@pytest.mark.parametrize("backend", ["flash", "fused", "unfused"])
def test_a_variable_removes_a_backend(backend, monkeypatch):
    monkeypatch.setenv(variable := f"NVTE_{backend.upper()}_ATTN", "0")
    assert any(variable in reason for reason in selection().refusals[backend])


def test_a_variable_demands_determinism(monkeypatch):
    assert not selection().problem.deterministic
    monkeypatch.setenv("NVTE_ALLOW_NONDETERMINISTIC_ALGO", "0")
    assert selection().problem.deterministic


def test_variables_turn_on_the_log(monkeypatch, caplog):
    monkeypatch.setenv("NVTE_DEBUG", "1")
    monkeypatch.setenv("NVTE_DEBUG_LEVEL", "1")
    te_attn.attention(*usages.qkv(11, 3))
    records = [record for record in caplog.records if record.name == "DotProductAttention"]
    assert any(r.levelno == logging.INFO and "FlashAttention" in r.getMessage() for r in records)


def test_a_variable_checks_lengths(monkeypatch):
    q, kv, lengths, starts = usages.program_inputs("packed")
    monkeypatch.setenv("TE_ATTN_CHECK", "1")
    with pytest.raises(ValueError, match="cu_seqlens"):
        usages.Packed()(q, kv, lengths.flip(0), starts)


def test_a_variable_chooses_the_instruction_set(monkeypatch):
    monkeypatch.setenv("TE_ATTN_CPU_ISA", "portable")
    assert selection().backend == "flash"
    monkeypatch.setenv("TE_ATTN_CPU_ISA", "unknown")
    with pytest.raises(ValueError, match="TE_ATTN_CPU_ISA"):
        selection()


def test_variables_turn_on_tuning_and_place_it(monkeypatch, tmp_path):
    monkeypatch.setenv("TE_ATTN_AUTOTUNE", "1")
    monkeypatch.setenv("TE_ATTN_CACHE_DIR", str(tmp_path))
    te_attn.attention(*usages.qkv(13, 3))
    assert any(path.is_file() for path in tmp_path.rglob("*"))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "value"),
    [("FAMILY", "sm80"), ("SHARED_KB", "99"), ("BACKWARD", "one_pass"), ("BACKWARD", "two_pass")],
)
def test_variables_steer_the_kernels(name, value, monkeypatch):
    inputs = [tensor.cuda().half() for tensor in usages.qkv(70, 2)]
    expected = te_attn.attention(*inputs, backend="unfused")
    monkeypatch.setenv(variable := f"TE_ATTN_FLASH_{name}", value)
    out = te_attn.attention(*inputs, backend="flash")
    torch.testing.assert_close(out, expected, rtol=0, atol=2**-9)
    monkeypatch.setenv(variable, "unknown")
    with pytest.raises(ValueError, match=variable):
        te_attn.attention(*inputs, backend="flash")
