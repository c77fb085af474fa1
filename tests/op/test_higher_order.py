"""torch.func, forward mode and second derivatives are right, or raise and name a backend."""

from functools import partial

import pytest
import torch
from torch.autograd import forward_ad

import te_attn
from harness import Case, check, packed, targets

SIZES = {"dtype": "fp64", "head_qk": 8, "head_v": 16, "kv_heads": 2, "lse": True}
LENGTHS = {"lengths_q": (9, 4), "lengths_kv": (0, 7)}
CASES = [
    Case(9, 7, format="sbhd", mask_type="causal_bottom_right", bias_type="alibi", max_logit=True),
    Case(9, 12, mask_type="padding", **LENGTHS, padding="holes", window=(2, 1), softcap=3.0),
    Case(9, 12, mask_type="arbitrary", bias_type="pre_scale_bias", softmax_type="learnable"),
    packed((9, 0, 4), (5, 3, 0), "padding_causal_bottom_right", gap=4, tail=2, max_logit=True),
    packed((5, 8), bias_type="post_scale_bias", softmax_type="learnable"),
    packed((5, 8), max_seqlen=False),
]


def under_a_transform(*arguments, **keywords):
    def call(unused):
        return te_attn.attention(*arguments, **keywords)

    one = torch.ones(())
    return torch.func.jvp(call, (one,), (one,))[0]


@targets.on([targets.UNFUSED_CPU, targets.UNFUSED_GPU])
def test_transformed_call_matches_the_reference(target):
    check([case.but(**SIZES) for case in CASES], target, attention=under_a_transform)


def plain(q, k, v):
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / 4
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v).flatten(-2)


def ours(q, k, v):
    return te_attn.attention(q, k, v, qkv_format="bshd", attn_mask_type="no_mask")


def jvp(attention, qkv):
    return torch.func.jvp(attention, tuple(qkv), tuple(qkv.flip(0)))[1]


def compiled_jvp(attention, qkv):
    torch.compiler.reset()
    return torch.compile(jvp, backend="aot_eager")(attention, qkv)


def dual(attention, qkv):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(attention(*forward_ad.make_dual(qkv, qkv.flip(0)))).tangent


def second_order(attention, qkv):
    qkv = qkv.clone().requires_grad_()
    (first,) = torch.autograd.grad(attention(*qkv).square().sum(), qkv, create_graph=True)
    return torch.autograd.grad(first[0].square().sum(), qkv)[0]


def per_sample(attention, qkv):
    gradient = torch.func.grad(lambda one: attention(*one[:, None]).square().sum())
    return torch.func.vmap(gradient, in_dims=1)(qkv)


def batched_backward(attention, qkv):
    def sums(qkv):
        return attention(*qkv).sum((1, 2))

    return torch.autograd.functional.jacobian(sums, qkv, vectorize=True)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "derivative", [jvp, compiled_jvp, dual, second_order, per_sample, batched_backward]
)
def test_derivative_matches_plain_attention(derivative, device):
    torch.manual_seed(0)
    qkv = torch.randn(3, 2, 8, 4, 16, device=device)
    got, expected = derivative(ours, qkv), derivative(plain, qkv.double())
    torch.testing.assert_close(got.double(), expected, atol=1e-3, rtol=1e-4)


@targets.on([target for target in targets.BACKENDS if target.backend != "unfused"])
@pytest.mark.parametrize("derivative", [jvp, dual, second_order])
def test_forced_fast_backend_raises_and_names_unfused(target, derivative):
    with target.active(), pytest.raises(te_attn.NoBackendError, match="need the unfused backend"):
        derivative(ours, torch.randn(3, 2, 8, 4, 16, device=target.device).bfloat16())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("return_lse", [False, True])
def test_second_derivatives_with_every_feature_match_finite_differences(device, return_lse):
    lengths = torch.tensor([0, 3, 5], device=device)

    def attention(qkv, bias, sink):
        torch.manual_seed(0)
        return te_attn.attention(
            qkv_layer=qkv,
            qkv_format="thd",
            attn_mask_type="padding_causal",
            cu_seqlens_q=lengths,
            cu_seqlens_kv=lengths,
            core_attention_bias_type="post_scale_bias",
            core_attention_bias=bias,
            softmax_offset=sink,
            softcap=2.0,
            attention_dropout=0.3,
            return_lse=return_lse,
        )

    shapes = [(5, 3, 2, 2), (1, 2, 3, 3), (2,)]
    leaves = [torch.randn(shape, device=device).double().requires_grad_() for shape in shapes]
    assert torch.autograd.gradgradcheck(attention, leaves, fast_mode=True, nondet_tol=1e-12)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("transform", ["jvp", "dual", "vjp", "compiled", "vmap"])
def test_transform_drops_what_the_plain_call_drops(transform, device):
    def attend(qkv):
        return te_attn.attention(*qkv, attention_dropout=0.4)

    def with_tangent(qkv):
        return torch.func.jvp(attend, (qkv,), (qkv,))[0]

    def with_dual(qkv):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(attend(forward_ad.make_dual(qkv, qkv))).primal

    torch.compiler.reset()
    function = {
        "jvp": with_tangent,
        "dual": with_dual,
        "vjp": lambda qkv: torch.func.vjp(attend, qkv)[0],
        "compiled": torch.compile(with_tangent, backend="aot_eager", fullgraph=True),
        "vmap": lambda qkv: torch.func.vmap(attend, randomness="same")(qkv[None])[0],
    }[transform]
    qkv = torch.randn(3, 20, 2, 4, 16, device=device)
    torch.manual_seed(0)
    expected = attend(qkv)
    torch.manual_seed(0)
    torch.testing.assert_close(function(qkv), expected)


def test_vmap_may_drop_otherwise_for_each_sample():
    qkv = torch.randn(3, 20, 2, 4, 16).expand(2, -1, -1, -1, -1, -1)
    attend = partial(te_attn.attention, attention_dropout=0.4)
    first, second = torch.func.vmap(attend, in_dims=0, randomness="different")(*qkv.unbind(1))
    assert not torch.equal(first, second)
