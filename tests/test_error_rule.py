"""The suite's own instruments: they must be right, and must notice what is wrong."""

from itertools import count
from random import Random

import pytest
import torch

import te_attn
from harness import Case, failure, make_data, targets
from harness.draw import HEAD_SIZES, SCALE, SEED, draw_case, draw_long_keys, draw_short
from harness.dropout import shared_pattern
from harness.emulation import emulate
from harness.error_rule import Rule, violations
from harness.poison import poisoned_memory
from harness.reference import default_slopes, reference

CASE = Case(300, 300, heads=2, kv_heads=1, mask_type="causal", window=(150, 0))


def test_reference_agrees_with_torch():
    case = Case(20, 30, kv_heads=2, dtype="fp64", mask_type="causal", bias_type="post_scale_bias")
    data = make_data(case, "cpu")
    leaves = [tensor.clone().requires_grad_() for tensor in (data.q, data.k, data.v, data.bias)]
    hidden = torch.ones(20, 30, dtype=torch.bool).triu(1)
    out = torch.nn.functional.scaled_dot_product_attention(
        *(leaf.transpose(1, 2) for leaf in leaves[:3]),
        attn_mask=leaves[3].masked_fill(hidden, -torch.inf),
        enable_gqa=True,
    ).transpose(1, 2)
    expected = [out, *torch.autograd.grad(out, leaves, data.dout)]
    torch.testing.assert_close(list(reference(case, data).values()), expected)


def test_default_slopes_of_six_heads():
    assert default_slopes(6).tolist() == [1 / 4, 1 / 16, 1 / 64, 1 / 256, 1 / 2, 1 / 8]


DRAWS = {
    "any": lambda *choices: draw_case(*choices, featured=True, longest=150),
    "short": draw_short,
    "long_keys": lambda *choices: draw_long_keys(*choices, paged=False, most_scores=2**16),
}


@pytest.mark.parametrize("shape", DRAWS)
def test_the_roundings_of_a_16_bit_kernel_pass(shape):
    random = Random(f"{SEED} {shape}")
    for _ in range(round(20 * SCALE)):
        case = DRAWS[shape](random, HEAD_SIZES["d64"] + HEAD_SIZES["dodd"], ["bf16", "fp16"])
        data = make_data(case, "cpu")
        keep = shared_pattern(case, "cpu") if case.dropout else None
        assert not violations(case, data, emulate(case, data, keep), keep), case


def blamed(rule, results):
    """The names of the results that break the rule."""
    words = rule.violations(results).split()
    return {word[1:].split("=")[0] for word in words if word.startswith("!")}


def judged(case):
    data = make_data(case, "cpu")
    rule, results = Rule(case, data), emulate(case, data)
    assert not rule.violations(results)
    return rule, results


@pytest.mark.parametrize("values", ["normal", "peaked", "common_key"])
@pytest.mark.parametrize(("dtype", "factor"), [("bf16", 1.01), ("fp16", 1.003)])
def test_a_scaled_output_fails(dtype, factor, values):
    rule, results = judged(CASE.but(dtype=dtype, values=values))
    assert blamed(rule, results | {"out": results["out"] * factor}) == {"out"}


@pytest.mark.parametrize("name", ["dq", "dk", "dv", "dbias"])
def test_a_scaled_gradient_fails(name):
    rule, results = judged(CASE.but(bias_type="post_scale_bias"))
    assert blamed(rule, results | {name: results[name] * 1.015}) == {name}


@pytest.mark.parametrize(
    ("values", "shift"), [("normal", 0.001), ("peaked", 0.001), ("large", 0.05)]
)
def test_a_shifted_log_sum_exp_fails(values, shift):
    rule, results = judged(CASE.but(lse=True, values=values))
    assert blamed(rule, results | {"lse": results["lse"] + shift}) == {"lse"}


def test_a_log_sum_exp_in_16_bits_fails():
    rule, results = judged(CASE.but(lse=True))
    assert blamed(rule, results | {"lse": results["lse"].half().float()}) == {"lse"}


@pytest.mark.parametrize("values", ["normal", "peaked", "large", "common_key"])
def test_a_dropped_tile_fails(values):
    case = Case(128, 4096, 1, 2, 1, values=values)
    rule, _ = judged(case)
    skipped = torch.zeros(case.shape("bhqk"), dtype=torch.bool)
    # Large scores leave most tiles with no weight at all, so drop one that holds a row's top key.
    top_key = (rule.data.k[0, :, 0].float() @ rule.data.q[0, 64, 1].float()).argmax()
    skipped[0, 1, 64:] = torch.arange(case.seq_kv) // 64 == top_key // 64
    assert blamed(rule, emulate(case, rule.data, skipped=skipped)) >= {"out", "dv"}


@pytest.mark.parametrize("name", ["out", "dq", "dk", "dv"])
def test_zeros_in_one_long_row_fail(name):
    """An average over so many keys is far smaller than those of the short sequence beside it."""
    lengths = {"lengths_q": (4, 4), "lengths_kv": (2, 40000)}
    rule, results = judged(Case(4, 40000, 2, 1, 1, 16, 16, mask_type="padding", **lengths))
    results[name][1, 3] = 0
    assert blamed(rule, results) == {name}


@pytest.mark.parametrize(
    ("factor", "complaint"), [(1.03, "when warm: !out="), (1 + 2**-23, "when warm: other bits")]
)
def test_a_fault_of_the_warm_call_alone_fails(factor, complaint):
    calls = count()

    def attention(*arguments, **keywords):
        return te_attn.attention(*arguments, **keywords) * (factor if next(calls) else 1)

    case = Case(32, 32, dtype="fp32")
    assert complaint in failure(case, targets.FLASH_CPU, attention=attention, warm=True)


def test_a_warm_call_that_reads_the_cold_calls_inputs_fails():
    seen = []

    def attention(*arguments, **keywords):
        seen.append(arguments)
        return te_attn.attention(*seen[0], **keywords)

    line = failure(Case(32, 32, train=False), targets.FLASH_CPU, attention=attention, warm=True)
    assert "when warm: !out=" in line


@pytest.mark.parametrize(
    "slip", [{"window": (151, 0)}, {"scale": 0.128}, {"softcap": 15.0}], ids=str
)
def test_a_small_slip_fails(slip):
    data = make_data(CASE, "cpu")
    assert "!" in violations(CASE, data, reference(CASE.but(**slip), data))


def test_one_nan_fails_and_is_located():
    data = make_data(CASE, "cpu")
    results = reference(CASE, data)
    results["dv"][1, 7, 0, 3] = torch.nan
    assert ", 1 in [1:2,7:8,0:1,3:4])" in violations(CASE, data, results)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_poisoned_memory_reads_as_nan(device):
    sizes = [1000, 100_000, 3_000_000]
    for size in sizes:
        torch.zeros(size, device=device)
    with poisoned_memory(device):
        fresh = [torch.empty(size, device=device) for size in sizes]
    assert all(tensor.isnan().all() for tensor in fresh)
