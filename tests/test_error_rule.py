"""The suite's own instruments: they must be right, and must notice what is wrong."""

import pytest
import torch

from harness import Case, make_data
from harness.error_rule import violations
from harness.poison import poisoned_memory
from harness.reference import default_slopes, naive, reference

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


def test_another_rounding_passes():
    data = make_data(CASE, "cpu")
    assert not violations(CASE, data, naive(CASE, data, variant=11))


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
    assert "(1 in [1:2,7:8,0:1,3:4])" in violations(CASE, data, results)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_poisoned_memory_reads_as_nan(device):
    sizes = [1000, 100_000, 3_000_000]
    for size in sizes:
        torch.zeros(size, device=device)
    with poisoned_memory(device):
        fresh = [torch.empty(size, device=device) for size in sizes]
    assert all(tensor.isnan().all() for tensor in fresh)
