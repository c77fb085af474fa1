"""Scores, scales and softcaps so large or small that a careless rounding would show."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import te_attn
from harness import Case, check, make_data, run, targets

both_backwards = pytest.mark.parametrize("backward", ["one_pass", "two_pass"])


@both_backwards
@pytest.mark.parametrize("head", [64, 80, 128, 256])
@targets.on([targets.FLASH_CPU, *targets.FLASH_FAMILIES])
def test_equal_keys_share_the_weight_at_any_size(target, head, backward):
    target.require()
    for keys, features in [(1, {}), (4, {}), (256, {}), (4, {"softcap": 1e12})]:
        case = Case(128, keys, 1, 2, 1, head, head, "fp16", backward=backward, **features)
        for value in (1000, 10000, 30000):
            data = make_data(case, target.device)
            data.q.fill_(value), data.k.fill_(value), data.v.fill_(1), data.dout.fill_(1)
            results = run(case, target, data)
            for name, expected in (("out", 1), ("dv", 2 * 128 / keys)):
                error = (results[name].double() / expected - 1).abs().max()
                assert error < 2**-9, f"{name} of {case} at {value}"


def attention_and_gradients(attend, q, k, v, dout):
    inputs = [x.detach().requires_grad_() for x in (q, k, v)]
    out = attend(*inputs)
    return out.detach(), *torch.autograd.grad(out, inputs, dout.view_as(out))


def torch_attention(backend):
    def attend(*inputs):
        with sdpa_kernel(backend):
            heads_first = (x.transpose(1, 2) for x in inputs)
            return scaled_dot_product_attention(*heads_first, is_causal=True).transpose(1, 2)

    return attend


@both_backwards
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("head", [64, 128])
@targets.on(targets.FLASH_FAMILIES)
def test_large_scores_are_as_exact_as_with_flash_attention_2(target, head, dtype, backward):
    target.require()
    case = Case(512, 512, 2, 4, 4, head, head, dtype)

    def ours(*inputs):
        return te_attn.attention(*inputs, qkv_format="bshd", attn_mask_type="causal")

    for top_score in (1e2, 1e3, 1e4, 1e5, 1e6, 1e7, 1e8, 1e9):
        data = make_data(case, target.device)
        gain = (top_score / 5) ** 0.5  # the largest of so many normal scores is about 5
        tensors = (data.q.clamp(-4, 4) * gain, data.k.clamp(-4, 4) * gain, data.v, data.dout)
        exact = attention_and_gradients(
            torch_attention(SDPBackend.MATH), *(x.double() for x in tensors)
        )
        peer = attention_and_gradients(torch_attention(SDPBackend.FLASH_ATTENTION), *tensors)
        with target.active(backward=backward):
            results = attention_and_gradients(ours, *tensors)
        for name, result, theirs, right in zip(
            ("out", "dq", "dk", "dv"), results, peer, exact, strict=True
        ):
            error = (result.view_as(right) - right).norm()
            their_error = (theirs - right).norm().nan_to_num(torch.inf)
            bound = 2 * their_error + torch.finfo(result.dtype).eps / 2 * right.norm()
            assert result.isfinite().all(), f"{name} at {top_score:g}"
            assert error <= bound, f"{name} at {top_score:g}: {error / bound:.2f} of the bound"


@targets.on(targets.FLASH_FAMILIES)
def test_split_keys_merge_at_large_scores(target):
    target.require()
    case = Case(3, 4096, 1, 4, 1, 128, 128, train=False)
    data = make_data(case, target.device)
    data.q.fill_(3000), data.k.fill_(3000)
    mean = data.v.double().mean(1, keepdim=True).expand(-1, 3, 4, -1)
    torch.testing.assert_close(run(case, target, data)["out"].double(), mean, rtol=2**-8, atol=1e-5)


@pytest.mark.parametrize("bias_type", ["no_bias", "alibi", "pre_scale_bias", "post_scale_bias"])
@targets.on([targets.FLASH_CPU, *targets.FLASH_FAMILIES])
def test_extreme_scale_and_softcap(target, bias_type):
    case = Case(100, 200, mask_type="causal_bottom_right", bias_type=bias_type, lse=True)
    cases = [case.but(scale=scale) for scale in (1e-50, -1e-50, 1e-25)]
    cases += [case.but(softcap=softcap) for softcap in (1e-50, 1e-25, 1e25, 1e38)]
    check([*cases, case.but(scale=1e-25, softcap=30.0)], target)


@pytest.mark.parametrize("sizes", [(128, 128), (160, 160), (192, 128)], ids=str)
@targets.on(targets.FLASH_FAMILIES)
def test_probabilities_too_small_for_float16_still_reach_dk(target, sizes):
    case = Case(211, 554, 3, 3, 3, *sizes, "fp16", mask_type="causal_bottom_right", values="peaked")
    check(case.but(scale=0.217), target)
