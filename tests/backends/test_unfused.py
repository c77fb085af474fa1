"""The unfused backend's tiling, and the op's internal level: shards, pages and mixed formats."""

import pytest
import torch

import te_attn
from harness import Case, check, packed, targets
from te_attn._core.operands import Inputs, Outputs, Rows
from te_attn._core.options import Options
from te_attn._torch.backends.unfused import passes, tiling
from te_attn._torch.op import layout, views
from te_attn._torch.op.attend import attend_checked
from te_attn._torch.op.steps import draw_seed

pytestmark = targets.on([targets.UNFUSED_CPU, targets.UNFUSED_GPU])
SMALL = {"head_qk": 8, "head_v": 8, "kv_heads": 2, "dtype": "fp32", "lse": True, "max_logit": True}
BIASED = {"bias_type": "post_scale_bias"}


@pytest.mark.parametrize("budget", [1, 700, 9000])
def test_any_budget_gives_the_same_results(target, budget, monkeypatch):
    monkeypatch.setitem(tiling.BUDGET, target.device, budget)
    lengths = {"lengths_q": (21, 4, 0), "lengths_kv": (30, 9, 3)}
    cases = [
        Case(21, 30, mask_type="causal_bottom_right", window=(5, 0), dropout=0.2, **BIASED),
        Case(30, 11, mask_type="causal_bottom_right", softmax_type="learnable", format="sbhd"),
        Case(30, 11, window=(2, 3), bottom_right=False, bias_axes="11q1", **BIASED),
        Case(21, 30, 3, mask_type="padding_causal_bottom_right", padding="holes", **lengths),
        packed((21, 0, 2, 9), (5, 3, 0, 17), gap=4, tail=3, dropout=0.2, bias_type="alibi"),
        *(packed((21, 1, 9), bias_axes=axes, **BIASED) for axes in ("bhqk", "1h1k", "b1q1")),
        packed((21, 1, 9), max_seqlen=False, deterministic=True, softmax_type="learnable"),
    ]
    check([case.but(**SMALL) for case in cases], target)


@pytest.fixture
def blocks(monkeypatch):
    """Lists the size of each block of scores. The CPU is taken to be as far away as a GPU."""
    sizes, softmax_step = [], passes.Pass.softmax_step

    def counted(*arguments):
        step, probs = softmax_step(*arguments)
        sizes.append(probs.numel())
        return step, probs

    monkeypatch.setattr(passes.Pass, "softmax_step", counted)
    monkeypatch.setattr(tiling, "is_remote", lambda _: True, raising=False)
    return sizes


def test_packed_work_does_not_grow_with_the_number_of_sequences(target, blocks):
    check(packed((100, *[2] * 50), max_seqlen=False, train=False, **SMALL), target)
    assert 0 < sum(blocks) / 2 <= 4 * 2 * 200**2  # cold and warm; heads x 2 x tokens^2


def train_packed(target, sequences, length, longest, **keywords):
    torch.manual_seed(0)
    qkv = torch.randn(sequences * length, 3, 2, 8, device=target.device, requires_grad=True)
    lengths = ints(target, *range(0, len(qkv) + 1, length))
    out = te_attn.attention(
        qkv_layer=qkv,
        qkv_format="thd",
        attn_mask_type="padding",
        backend="unfused",
        **dict.fromkeys(("cu_seqlens_q", "cu_seqlens_kv"), lengths),
        **dict.fromkeys(("max_seqlen_q", "max_seqlen_kv"), longest),
        **keywords,
    )
    return torch.autograd.grad(out.square().sum(), qkv)[0]


@pytest.mark.parametrize(("sequences", "longest"), [(160, None), (160, 1 << 20), (1, 1 << 20)])
def test_packed_work_follows_the_lengths_whatever_the_bound(target, blocks, sequences, longest):
    expected = train_packed(target, sequences, 64, 64)
    needed = sum(blocks)
    torch.testing.assert_close(train_packed(target, sequences, 64, longest), expected)
    assert sum(blocks) == 2 * needed


def test_deterministic_packed_call_takes_no_more_blocks(target, blocks, monkeypatch):
    monkeypatch.setattr(tiling, "MAX_TILE_ROWS", 4)  # many tiles add to each key
    expected = train_packed(target, 50, 64, 64)
    usual = len(blocks)
    first, second = (train_packed(target, 50, 64, 64, deterministic=True) for _ in range(2))
    assert len(blocks) == 3 * usual and torch.equal(first, second)
    torch.testing.assert_close(first, expected)


def test_decoding_work_follows_the_length_and_not_the_cache(target, blocks):
    q = torch.randn(1, 1, 4, 64, device=target.device)
    cache = torch.randn(1, 1, 4, 64, device=target.device).expand(1, 1 << 17, 4, 64)
    keywords = {"qkv_format": "bshd", "attn_mask_type": "padding", "backend": "unfused"}
    out = te_attn.attention(q, cache, cache, cu_seqlens_kv=ints(target, 0, 51), **keywords)
    torch.testing.assert_close(out, cache[:, :1].flatten(2))
    assert blocks == [4 * 51]


@pytest.mark.parametrize("transformed", [False, True])
def test_float32_stays_exact_when_torch_may_round_its_products(target, transformed, monkeypatch):
    def attend(qkv):
        return te_attn.attention(*qkv, backend="unfused")

    def results(qkv):
        if transformed:
            out, pull_back = torch.func.vjp(attend, qkv)
            return out, pull_back(out)[0]
        out = attend(qkv.requires_grad_())
        return out, torch.autograd.grad(out, qkv, out)[0]

    if not target.is_gpu:  # only some processors have bfloat16 products
        bmm = torch.bmm
        rounded = lambda x: x.bfloat16().float() if x.dtype == torch.float32 else x  # noqa: E731
        monkeypatch.setattr(torch, "bmm", lambda *pair: bmm(*map(rounded, pair)))
    qkv = torch.randn(3, 128, 2, 2, 64, device=target.device)
    expected = results(qkv.double())
    torch.set_float32_matmul_precision("high" if target.is_gpu else "medium")
    try:
        got = results(qkv)
    finally:
        torch.set_float32_matmul_precision("highest")
    for result, exact in zip(got, expected, strict=True):
        assert result.dtype == torch.float32 and (result - exact).norm() < 2e-6 * exact.norm()


def ints(target, *values):
    return torch.tensor(values, dtype=torch.int32, device=target.device)


def test_shards_of_keys_add_up_to_the_whole(target):
    q, k, v, dout = torch.randn(4, 2, 24, 4, 8, device=target.device)
    options = Options(window=(9, 0), bias_type="alibi", dropout=0.3, backend="unfused")
    needs = (False, False)  # so the backward has no residual to rely on
    whole = Inputs(q, k, v, seed=draw_seed(q))
    outputs, _ = views.forward(whole, options, needs)
    expected = views.backward(whole, options, outputs, dout, "unfused", needs)

    # The second sequence's last two heads and last 14 queries, against two halves of the keys.
    options = options._replace(batch_offset=1, head_offset=2, total_heads=4)
    outside = Outputs(outputs.out[1:, 10:, 2:], outputs.lse[1:, 2:, 10:].contiguous())
    out, dq = 0, 0
    for first in (0, 12):
        shard = whole._replace(
            q=q[1:, 10:, 2:],
            k=k[1:, first : first + 12, 2:],
            v=v[1:, first : first + 12, 2:],
            q_rows=Rows(offsets=ints(target, 10)),
            kv_rows=Rows(offsets=ints(target, first)),
        )
        part, _ = views.forward(shard, options, needs)
        out = out + part.out * (part.lse - outside.lse).exp().mT[..., None]
        dq = dq + views.backward(shard, options, outside, dout[1:, 10:, 2:], "unfused", needs).q
    torch.testing.assert_close((out, dq), (outside.out, expected.q[1:, 10:, 2:]))


@pytest.mark.parametrize("q_format", ["bshd", "sbhd", "thd"])
@pytest.mark.parametrize("kv_format", ["bshd", "thd", "paged"])
def test_formats_may_differ(target, q_format, kv_format):
    q = torch.randn(2, 3, 4, 8, device=target.device, requires_grad=True)
    kv = torch.randn(2, 2, 12, 2, 8, device=target.device, requires_grad=True)
    dense = Inputs(q, *kv, Rows(ints(target, 0, 3, 5)), Rows(ints(target, 0, 12, 18)))
    options = Options(window=(-1, 0), bottom_right=True, backend="unfused")

    inputs = dense
    if q_format == "thd":
        inputs = inputs._replace(q=q.view(1, 6, 4, 8))
    if kv_format == "thd":
        inputs = inputs._replace(k=kv[0].view(1, 24, 2, 8), v=kv[1].view(1, 24, 2, 8))
    if kv_format == "paged":
        k, v = kv.view(2, 6, 4, 2, 8).flip(1)
        table = ints(target, [5, 4, 3], [2, 1, 99])  # the last page is never needed
        inputs = inputs._replace(k=k, v=v, page_table=table)

    def results(inputs, options):
        out = attend_checked(layout.as_operands(inputs, options), options)[0]
        out = layout.split_heads(out, inputs, options.q_format).reshape(q.shape)
        return out, torch.autograd.grad(out.square().sum(), (q, kv))

    mixed = options._replace(q_format=q_format, kv_format=kv_format)
    torch.testing.assert_close(results(inputs, mixed), results(dense, options))
