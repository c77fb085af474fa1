"""The drop-in for torch's scaled_dot_product_attention, against the original in float64."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as original

from te_attn.integrations.sdpa import scaled_dot_product_attention

Q, KV = (2, 4, 20, 16), (2, 4, 33, 16)
CALLS = {
    "plain": (Q, KV, KV, {}),
    "causal": (Q, KV, KV, {"is_causal": True, "scale": 0.4}),
    "causal_more_queries": (KV, Q, Q, {"is_causal": True}),
    "value_size": (Q, KV, (2, 4, 33, 24), {}),
    "gqa": (Q, (2, 2, 33, 16), (2, 2, 33, 16), {"enable_gqa": True}),
    "uneven_gqa": (Q, (2, 2, 33, 16), (2, 1, 33, 16), {"enable_gqa": True}),
    "two_axes": (Q[2:], KV[2:], KV[2:], {}),
    "three_axes": (Q[1:], KV[1:], KV[1:], {"bool": (4, 20, 33)}),
    "five_axes": ((3, *Q), (3, *KV), KV, {"float": (3, 1, 1, 20, 33)}),
    "broadcast_keys": (Q, (1, 1, 33, 16), KV[2:], {}),
    "broadcast_queries": ((1, 1, 20, 16), KV, KV, {}),
    "bool_mask": (Q, KV, KV, {"bool": (20, 33)}),
    "key_mask": (Q, KV, KV, {"bool": (2, 1, 1, 33)}),
    "row_mask": (Q, KV, KV, {"bool": (2, 1, 20, 1)}),
    "float_mask": (Q, KV, KV, {"float": (4, 20, 33)}),
}


@pytest.mark.parametrize("name", CALLS)
def test_matches_torch(name, device, dtype, assert_near, problems):
    *shapes, keywords = CALLS[name]
    keywords = dict(keywords)
    if "float" in keywords:
        shapes.append(keywords.pop("float"))
    if "bool" in keywords:
        keywords["attn_mask"] = torch.rand(keywords.pop("bool"), device=device) < 0.7
    ours = [torch.randn(shape, device=device, dtype=dtype, requires_grad=True) for shape in shapes]
    theirs = [tensor.detach().double().requires_grad_() for tensor in ours]

    actual = scaled_dot_product_attention(*ours, **keywords)
    with sdpa_kernel(SDPBackend.MATH):
        expected = original(*theirs, **keywords)
    dout = torch.randn_like(actual)
    actual.backward(dout)
    expected.backward(dout.double())
    assert_near(actual, expected)
    for tensor, reference in zip(ours, theirs, strict=True):
        assert_near(tensor.grad, reference.grad)


@pytest.mark.parametrize(("make", "diagonal"), [(causal_upper_left, 0), (causal_lower_right, 13)])
def test_causal_bias(make, diagonal):
    q, k = torch.randn(Q), torch.randn(KV)
    expected = original(q, k, k, torch.ones(20, 33, dtype=torch.bool).tril(diagonal))
    torch.testing.assert_close(scaled_dot_product_attention(q, k, k, make(20, 33)), expected)


def test_an_expanded_key_mask_runs_as_padding(problems):
    q, k = torch.randn(Q), torch.randn(KV)
    mask = (torch.rand(2, 1, 1, 33) < 0.7).expand(2, 4, 20, 33)
    actual = scaled_dot_product_attention(q, k, k, mask, is_causal=True)
    torch.testing.assert_close(actual, original(q, k, k, mask.tril()))
    assert problems[0].mask_type == "padding_causal"


@pytest.mark.parametrize("rate", [0.25, 1.0])
def test_dropout(rate):
    q = torch.zeros(8, 4, 64, 64)
    weights = scaled_dot_product_attention(q, q, torch.eye(64), dropout_p=rate)
    assert (weights == 0).float().mean().item() == pytest.approx(rate, abs=0.01)


def test_an_empty_batch():
    q = torch.zeros(0, 4, 5, 8)
    assert scaled_dot_product_attention(q, q, q).shape == q.shape


def test_compiles_whole():
    q, k, mask = torch.randn(Q), torch.randn(KV), torch.rand(20, 33) < 0.7
    compiled = torch.compile(scaled_dot_product_attention, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(q, k, k, mask), original(q, k, k, mask))


def test_bad_arguments_are_named():
    q, k = torch.zeros(Q), torch.zeros(2, 2, 33, 16)
    with pytest.raises(ValueError, match="enable_gqa"):
        scaled_dot_product_attention(q, k, k)
    with pytest.raises(ValueError, match=r"attn_mask has shape \(3, 20\)"):
        scaled_dot_product_attention(q, q, q, torch.zeros(3, 20))
    with pytest.raises(TypeError, match="value must be a tensor"):
        scaled_dot_product_attention(q, q, None)


@pytest.mark.parametrize("keywords", [{}, {"attn_mask": torch.zeros(20, 33)}, {"enable_gqa": True}])
@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1), (2, 0, 1), (1, 2, 0)])
def test_the_result_has_the_strides_that_torch_gives(order, keywords):
    q = torch.empty_permuted(Q, (*order, 3)).normal_()
    k = torch.randn(2, 2 if "enable_gqa" in keywords else 4, 33, 16)
    actual = scaled_dot_product_attention(q, k, k, **keywords)
    torch.testing.assert_close(actual, original(q, k, k, **keywords), check_stride=True)
    assert actual.stride() == q.stride()


@pytest.mark.parametrize("name", ["value_size", "three_axes", "five_axes", "broadcast_queries"])
def test_a_contiguous_query_gives_a_contiguous_result(name):
    assert scaled_dot_product_attention(*map(torch.randn, CALLS[name][:3])).is_contiguous()


def test_strides_are_kept_when_compiled_for_any_length():
    compiled = torch.compile(
        scaled_dot_product_attention, fullgraph=True, dynamic=True, backend="aot_eager"
    )
    for q in (torch.randn(Q), torch.randn(20, 2, 4, 16).permute(1, 2, 0, 3)):
        torch.testing.assert_close(compiled(q, q, q), original(q, q, q), check_stride=True)


def test_scalars_may_come_in_tensors_that_need_no_gradient():
    q, held = torch.randn(Q), {"scale": torch.tensor(0.25), "dropout_p": torch.tensor(0.0)}
    actual = scaled_dot_product_attention(q, q, q, **held)
    torch.testing.assert_close(actual, original(q, q, q, **held))
    with pytest.raises(ValueError, match="scale requires a gradient"):
        scaled_dot_product_attention(q, q, q, scale=torch.tensor(0.25, requires_grad=True))


@pytest.mark.parametrize("arguments", [(None, True), (None, 0.0, 0.125)])
def test_arguments_out_of_order_are_refused(arguments):
    q = torch.randn(Q)
    with pytest.raises(TypeError, match="is_causal"):
        scaled_dot_product_attention(q, q, q, *arguments)
