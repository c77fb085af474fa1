"""Values, masks and strides on which attention libraries are known to have gone wrong."""

import pytest
import torch

import te_attn
from harness import Call, Case, check, make_data, packed, run, targets
from harness.error_rule import violations

pytestmark = targets.on(targets.EVERY_CHOICE)
BIASED = {"bias_type": "post_scale_bias"}


@pytest.fixture(autouse=True)
def _needs_target(target):
    target.require()


def assert_same(results, expected):
    """Up to the order of atomic sums."""
    torch.testing.assert_close(results, expected, rtol=2**-7, atol=1e-4)


@pytest.mark.parametrize("means", ["mask", "bias"])
def test_row_with_no_visible_key(target, means):
    case = Case(8, 8, mask_type="arbitrary") if means == "mask" else Case(8, 8, **BIASED)
    data = make_data(case, target.device)
    if means == "mask":
        data.hidden[:, :, 5] = True
    else:
        data.bias[:, :, 5] = -torch.inf
    check(case, target, data)
    results = run(case, target, data)
    assert not results["out"][:, 5].any() and not results["dq"][:, 5].any()
    data.dout[:, 5] *= 1000
    assert_same(run(case, target, data), results)


@pytest.mark.parametrize("dtype", ["fp16", "bf16", "fp32"])
def test_row_at_the_lowest_finite_bias_is_not_hidden(target, dtype):
    half_only = target.is_gpu and target.backend == "flash" and dtype == "fp32"
    case = Case(8, 8, **BIASED).but(**({"bias_fp32": True} if half_only else {"dtype": dtype}))
    data = make_data(case, target.device)
    data.bias[:, :, 0] = torch.finfo(data.bias.dtype).min
    check(case, target, data)


def test_bias_that_swallows_the_scores_acts_as_the_lowest_one(target):
    """float32 loses a score that it adds to -1e9. The float64 reference does so only far below."""
    # Fused divides such a row's dout by its number of keys, which rounds unless that is 2^n.
    case = Case(200, 256 if target is targets.FUSED else 200, bias_axes="1hqk", **BIASED)
    low, lowest = (make_data(case, target.device) for _ in range(2))
    for data, value in ((low, -1e9), (lowest, torch.finfo(torch.bfloat16).min)):
        data.bias[:, :, :70] = data.bias[..., :90] = value
    assert not violations(case, lowest, run(case, target, low))


@pytest.mark.parametrize("padding", ["cu_seqlens", "right", "left"])
def test_garbage_in_padding(target, padding):
    case = Case(16, 16, mask_type="padding", lengths_q=(16, 5), lengths_kv=(16, 5), padding=padding)
    check(case, target)
    clean = run(case.but(garbage="0"), target)
    for garbage in ("nan", "inf"):
        assert_same(run(case.but(garbage=garbage), target), clean)


@pytest.mark.parametrize("bias_type", ["no_bias", "post_scale_bias"])
@pytest.mark.parametrize("lengths", [(64, 64), (192, 192), (200, 200), (1, 128)], ids=str)
def test_very_negative_scores(target, lengths, bias_type):
    case = Case(*lengths, bias_type=bias_type)
    data = make_data(case, target.device)
    data.q.fill_(4)
    data.k.mul_(0.05).sub_(4)
    if data.bias is not None:
        data.bias.zero_()
    check(case, target, data)


@pytest.mark.parametrize("direction", [1, -1])
def test_scores_that_climb_or_fall_from_tile_to_tile(target, direction):
    """The running maximum changes by far more than a float can span without rescaling."""
    case = Case(130, 700, batch=1, lse=True)
    data = make_data(case, target.device)
    data.q[..., 0] = 8 * direction
    data.k[..., 0] = torch.linspace(-100, 100, case.seq_kv)[:, None]
    check(case, target, data)


def test_unused_tail_of_a_packed_buffer(target):
    check(packed([10, 22], tail=8), target)


@pytest.mark.parametrize("left", [3, 0])
def test_window_edges(target, left):
    case = Case(64, 64, mask_type="causal", window=(left, 0))
    data = make_data(case, target.device)
    data.q.zero_()
    data.v.copy_(torch.eye(64)[:, None])
    check(case, target, data)
    band = torch.ones(64, 64, device=target.device).tril().triu(-left)
    weights = (band / band.sum(1, keepdim=True)).bfloat16()[:, None].expand_as(data.v)
    assert torch.equal(run(case, target, data)["out"], weights)


def test_mask_that_the_mask_type_does_not_read(target):
    segment = torch.arange(8, device=target.device) < 3

    def with_mask(*arguments, **keywords):
        te_attn._torch.selection.choices.reset()  # the warning comes once
        with pytest.warns(UserWarning, match="arbitrary"):
            mask = (segment[:, None] != segment)[None, None]
            return te_attn.attention(*arguments, attention_mask=mask, **keywords)

    check(Case(8, 8, mask_type="causal"), target, attention=with_mask)


def test_bidirectional_prefix(target):
    case = Case(256, 256, mask_type="arbitrary", mask_axes="11qk")
    data = make_data(case, target.device)
    data.hidden = torch.ones_like(data.hidden).triu(1)
    data.hidden[..., :50] = False
    check(case, target, data)


@pytest.mark.parametrize("mask_type", ["padding", "padding_causal"])
@pytest.mark.parametrize("padding", ["left", "holes"])
def test_keys_that_do_not_come_first(target, padding, mask_type):
    lengths = {"lengths_q": (256, 256), "lengths_kv": (200, 31)}
    check(Case(256, 256, mask_type=mask_type, padding=padding, **lengths), target)


@pytest.mark.parametrize("train", [False, True])
def test_one_query_over_left_padded_keys(target, train):
    lengths = {"lengths_q": (1, 1, 1), "lengths_kv": (300, 140, 1)}
    case = Case(1, 300, 3, kv_heads=2, mask_type="padding", padding="left", train=train, **lengths)
    causal = case.but(mask_type="padding_causal_bottom_right")
    check([case, causal, causal.but(window=(150, 0)), causal.but(bias_type="alibi")], target)


@pytest.mark.parametrize("axes", ["1hqk", "b1qk", "11qk", "bhqk", "b11k"])
def test_broadcast_bias(target, axes):
    check(Case(64, 64, kv_heads=2, bias_axes=axes, **BIASED), target)


def test_strided_output_gradient(target):
    case = Case(32, 32)
    with target.active():
        call = Call(case, make_data(case, target.device))
        dense = call.upstream["out"]
        for strided in (
            dense.transpose(0, 1).contiguous().transpose(0, 1),
            dense.mT.contiguous().mT,
            dense.repeat_interleave(2, dim=-1)[..., ::2],
            dense.new_ones(()).expand_as(dense),
        ):
            call.upstream["out"] = strided.contiguous()
            expected = call()
            call.upstream["out"] = strided
            assert_same(call(), expected)


@pytest.mark.parametrize("shifts", [(1, 2, 3), (0, 0, 4)], ids=str)
def test_misaligned_start(target, shifts):
    def shifted(*tensors, **keywords):
        moved = (
            torch.cat([tensor.new_zeros(shift), tensor.flatten()])[shift:].view_as(tensor)
            for tensor, shift in zip(tensors, shifts, strict=True)
        )
        return te_attn.attention(*moved, **keywords)

    check(Case(64, 64), target, attention=shifted)


def test_mixed_layouts(target):
    def with_sliced_value(q, k, v, **keywords):
        return te_attn.attention(q, k, torch.stack([q, k, v], dim=2)[:, :, 2], **keywords)

    check(Case(32, 32), target, attention=with_sliced_value)
    check(Case(32, 32, memory="transposed"), target)


def test_keys_broadcast_over_the_batch(target):
    """A stride of 0, as `expand` gives when many sequences share one context."""

    def with_shared_keys(q, k, v, **keywords):
        return te_attn.attention(q, k[:1].expand_as(k), v[:1].expand_as(v), **keywords)

    case = Case(40, 150, batch=3, train=False)
    data = make_data(case, target.device)
    data.k[1:], data.v[1:] = data.k[0], data.v[0]
    check(case, target, data, with_shared_keys)


@pytest.mark.parametrize("shape", [(16, 16, 0), (0, 16, 2), (16, 0, 2)], ids=str)
def test_empty_tensors(target, shape):
    case = Case(*shape, lse=True, max_logit=True)
    check([case, case.but(softmax_type="learnable", **BIASED)], target)


@pytest.mark.parametrize("size", [64, 256])
def test_empty_sequences(target, size):
    case = packed([0, 20, 10], [12, 28, 0], "padding", head_qk=size, head_v=size)
    check(case, target)
    results = run(case, target)
    assert not results["dk"][0].any() and not results["dv"][0].any()
    assert not results["out"][2].any() and not results["dq"][2].any()


@pytest.mark.parametrize("form", ["int64", "strided", "on_the_cpu"])
def test_lengths_in_another_form(target, form):
    convert = {
        "int64": torch.Tensor.long,
        "strided": lambda lengths: lengths.repeat_interleave(2)[::2],
        "on_the_cpu": torch.Tensor.cpu,
    }[form]

    def converted(*arguments, **keywords):
        changed = {name: convert(keywords[name]) for name in ("cu_seqlens_q", "cu_seqlens_kv")}
        return te_attn.attention(*arguments, **keywords | changed)

    check(packed([200]), target, attention=converted)


@pytest.mark.parametrize(
    ("name", "wrong"),
    [
        ("max_seqlen", 64),
        ("cu_seqlens", [0, 2**30]),
        ("cu_seqlens", [-(2**30), 200]),
        ("cu_seqlens", [200, 0]),
    ],
    ids=str,
)
def test_wrong_lengths_stay_in_bounds_and_are_reported(target, monkeypatch, name, wrong):
    case = packed([200])
    with target.active():
        call = Call(case, make_data(case, target.device))
        if name == "cu_seqlens":
            wrong = torch.tensor(wrong, dtype=torch.int32, device=target.device)
        call.keywords |= {f"{name}_q": wrong, f"{name}_kv": wrong}
        # A read past either end of an input would bring NaN into the first rows.
        margin = torch.full_like(call.leaves[0], torch.nan)
        call.arguments = [torch.cat([margin, leaf, margin])[200:400] for leaf in call.leaves]
        assert call.raw()["out"][:64].isfinite().all()
        monkeypatch.setenv("TE_ATTN_CHECK", "1")
        with pytest.raises(ValueError, match=name):
            call.raw()


def test_calls_that_differ_in_one_setting(target):
    base = Case(64, 64, mask_type="causal")
    changes = [
        {"scale": 0.3},
        {"dtype": "fp16"},
        {"memory": "sliced"},
        {"window": (9, 0)},
        {"window": (10, 0)},
        {"mask_type": "no_mask"},
    ]
    check([case for change in changes * 2 for case in (base, base.but(**change))], target)


def test_unequal_head_sizes(target):
    check(packed([20, 28], head_qk=192, head_v=128), target)


def test_one_query_over_very_many_keys_trains(target):
    check(Case(1, 65536, batch=1, heads=2, kv_heads=1), target)


def test_log_sum_exp_in_the_loss(target):
    case = Case(32, 32, lse=True)
    check(case, target)
    data = make_data(case, target.device)
    data.dout.fill_(1)
    data.dlse = 2 * run(case, target, data)["lse"]
    check(case, target, data)
    with target.active():
        call = Call(case, data)
        out, lse = te_attn.attention(*call.arguments, **call.keywords)
        (out.sum() + lse.square().sum()).backward()
    expected = run(case, target, data)
    assert_same([leaf.grad for leaf in call.leaves], [expected[n] for n in ("dq", "dk", "dv")])
