"""Score functions in the GPU's kernels: each path through them, against float64."""

import logging
import math

import pytest
import torch

import te_attn
from harness.score_reference import assert_matches
from harness.targets import FLASH_FAMILIES, SM80, SM90, on
from te_attn._core.score.operations import OPERATIONS

HEADS, KV_HEADS, SEQ_Q, SEQ_KV = 4, 2, 333, 460


def normal(*shape, dtype=torch.float32, trained=True):
    return torch.randn(shape, device="cuda").to(dtype).requires_grad_(trained)


def by_distance():
    def make(table, buckets):
        def function(score, batch, head, q, k):
            bucket = (k - q).clamp(-9, 9) + 9
            return score + table[head, q + SEQ_KV - k] - 0.5 * buckets[bucket]

        return function

    return make, normal(HEADS, SEQ_Q + SEQ_KV), normal(19, dtype=torch.bfloat16)


def by_position():
    def make(of_query, of_key, of_head, of_score):
        def function(score, batch, head, q, k):
            return score * of_query[batch, q] * of_head[head] + of_key[k] + of_score[q, k]

        return function

    return make, normal(2, SEQ_Q), normal(SEQ_KV), normal(HEADS), normal(SEQ_KV, SEQ_Q).T


def capped():
    def function(score, batch, head, q, k):
        return torch.where(k % 5 == 4, -math.inf, 2.0 * torch.tanh(score / 1.5) + 0.01 * (q - k))

    return (lambda: function,)


def rising_to_the_left():
    return (lambda: lambda score, batch, head, q, k: score + 0.25 * (q - k) * head,)


def attend_with(**options):
    return lambda q, k, v, f: te_attn.attention(q, k, v, qkv_format="bshd", score_fn=f, **options)


def matrices(size, seq_q=SEQ_Q, seq_kv=SEQ_KV, dtype=torch.bfloat16):
    torch.manual_seed(0)
    shapes = (seq_q, HEADS), (seq_kv, KV_HEADS), (seq_kv, KV_HEADS)
    return [normal(2, *shape, size, dtype=dtype) for shape in shapes]


def band(seq_q, seq_kv, left, right):
    distance = torch.arange(seq_kv, device="cuda") - torch.arange(seq_q, device="cuda")[:, None]
    return (distance >= -left) & (distance <= right)


@pytest.mark.parametrize(
    ("target", "case", "size", "backward", "changes"),
    [
        SM90.param(by_distance, 64, "one_pass", {}, suffix="-distance"),
        SM90.param(by_distance, 128, "two_pass", {}, suffix="-distance-two-passes"),
        SM90.param(by_position, 128, "one_pass", {}, suffix="-position"),
        SM90.param(by_distance, 80, "one_pass", {}, suffix="-d80"),
        SM90.param(by_position, 96, "two_pass", {}, suffix="-d96"),
        SM90.param(capped, 64, "one_pass", {}, suffix="-capped"),
        SM90.param(rising_to_the_left, 128, "", {}, suffix="-rising"),
        SM90.param(by_position, 64, "", {"dtype": torch.float32}, suffix="-float32"),
        SM80.param(by_distance, 512, "", {"seq_q": 16}, suffix="-wide"),
        SM80.param(by_distance, 64, "", {"seq_q": 13, "seq_kv": 15}, suffix="-short"),
    ],
)
def test_a_function_and_its_captured_gradients(target, case, size, backward, changes):
    attend = attend_with(
        attn_mask_type="no_mask", window_size=(300, 140), bottom_right_diagonal=False
    )
    with target.active(backward=backward):
        qkv, (make, *captured) = matrices(size, **changes), case()
        visible = band(qkv[0].size(1), qkv[1].size(1), 300, 140)
        assert_matches(attend, make, qkv, captured, visible=visible)


@on([SM80])
def test_it_comes_between_the_softcap_and_the_bias_and_before_masks(target):
    with target.active():
        qkv, (make, *captured) = matrices(64), by_position()
        hidden = torch.rand(SEQ_Q, SEQ_KV, device="cuda") < 0.5
        bias = normal(1, HEADS, SEQ_Q, SEQ_KV, dtype=torch.bfloat16, trained=False)
        sink = normal(HEADS, trained=False)
        attend = attend_with(
            attn_mask_type="arbitrary",
            attention_mask=hidden,
            softcap=2.0,
            core_attention_bias_type="pre_scale_bias",
            core_attention_bias=bias,
            softmax_offset=sink,
        )
        others = {"visible": ~hidden, "softcap": 2.0, "bias": bias / 8, "sink": sink.double()}
        assert_matches(attend, make, qkv, captured, **others)


@on([SM90])
def test_packed_sequences_with_dropout_get_what_the_same_bias_gives(target):
    with target.active():
        qkv = [x.flatten(0, 1) for x in matrices(64, 250, 250)]
        bounds = torch.tensor([0, 300, 301, 490], dtype=torch.int32, device="cuda")
        options = {"qkv_format": "thd", "cu_seqlens_q": bounds, "cu_seqlens_kv": bounds}
        options |= {"attn_mask_type": "padding_causal", "attention_dropout": 0.3}
        table, position = normal(HEADS, 600), torch.arange(300, device="cuda")
        bias = table[None, :, position[:, None] - position]
        results = []
        for change in (
            {"score_fn": lambda score, batch, head, q, k: score + table[head, q - k]},
            {"core_attention_bias_type": "post_scale_bias", "core_attention_bias": bias},
        ):
            torch.manual_seed(1)
            out = te_attn.attention(*qkv, **options, **change)
            results.append((out, *torch.autograd.grad(out.square().sum(), (*qkv, table))))
        for got, wanted in zip(*results, strict=True):
            assert (got - wanted).norm() < torch.finfo(out.dtype).eps * wanted.norm()


@on(FLASH_FAMILIES)
@pytest.mark.parametrize("queries", [1, 20])
def test_decoding_gives_each_packed_row_its_own_head_and_position(target, queries):
    def make(table):
        return lambda score, batch, head, q, k: score * (1 + batch) + table[head, q - k]

    with target.active():
        qkv = [x.detach() for x in matrices(128, queries, 3000)]
        table = normal(HEADS, 3000, trained=False)
        assert_matches(attend_with(attn_mask_type="no_mask"), make, qkv, [table])


def values_of(function, heads, count):
    """With one key, the log-sum-exp is the function's value, for each head and query."""
    q = torch.zeros(1, count, heads, 64, dtype=torch.bfloat16, device="cuda")
    options = {"qkv_format": "bshd", "attn_mask_type": "no_mask", "return_lse": True}
    return te_attn.attention(q, q[:, :1], q[:, :1], score_fn=function, **options)[1][0]


def call_operation(name, x, y):
    if name.startswith("to_"):
        return x.to(getattr(torch, name[3:]))
    if name == "trunc_divide":
        return torch.div(x, y, rounding_mode="trunc")
    if name == "where":
        return torch.where(x > y, x, y + y)
    return getattr(torch, name)(*(x, y)[: OPERATIONS[name].arity])


POSITIVE = ["pow", "sqrt", "rsqrt", "log", "log2", "log10", "log1p"]
ON_FLOATS = [
    name for name, each in OPERATIONS.items() if each.takes != "bits" and name not in POSITIVE
]
ON_INTEGERS = [name for name, each in OPERATIONS.items() if each.takes in ("bits", "number")]


@on([SM80])
@pytest.mark.parametrize(
    ("names", "kind"),
    [
        (POSITIVE, "positive"),
        (ON_FLOATS[0::2], "float"),
        (ON_FLOATS[1::2], "float"),
        (ON_INTEGERS, "int32"),
        (ON_INTEGERS, "int64"),
    ],
    ids=lambda each: each if isinstance(each, str) else each[0],
)
def test_each_operation_and_derivative_is_torchs(target, names, kind):
    """Each head takes one operation."""

    def make(xs, ys):
        def function(score, batch, head, q, k):
            x, y = xs[head, q], ys[head, q]
            for index, name in enumerate(names):
                score = torch.where(head == index, call_operation(name, x, y).float(), score)
            return score

        return function

    with target.active():
        torch.manual_seed(0)
        pair = 3 * torch.randn(2, len(names), 200, device="cuda")
        pair[1, :, :20] = pair[0, :, :20]
        if kind.startswith("int"):
            pair = torch.where(pair.abs() < 1, 2, pair.clamp(-7, 7)).to(getattr(torch, kind))
        # Small, since a score in the hundreds leaves its probability only 13 good bits.
        xs, ys = (x.clone() for x in (pair.abs() / 3 if kind == "positive" else pair))
        leaves = [x.requires_grad_() for x in (xs, ys) if x.is_floating_point()]
        got = values_of(make(xs, ys), len(names), 200)
        wanted = [call_operation(*each).float() for each in zip(names, xs, ys, strict=True)]
        pairs = [(got, torch.stack(wanted))]
        if leaves:
            has_slope = [OPERATIONS[name].partials or name == "to_float32" for name in names]
            rows = [row.sum() for row, has in zip(wanted, has_slope, strict=True) if has]
            gradients = (torch.autograd.grad(total, leaves) for total in (got.sum(), sum(rows)))
            pairs += zip(*gradients, strict=True)
        for part, (ours, theirs) in enumerate(pairs):
            close = torch.isclose(ours, theirs, rtol=5e-5, atol=5e-5).all(1).tolist()
            wrong = [name for name, agrees in zip(names, close, strict=True) if not agrees]
            assert not wrong, ("value", "dx", "dy")[part]


@on([SM80])
def test_no_index_leaves_its_tensor(target):
    with target.active():
        guarded = torch.full((3, 9), math.nan, device="cuda")
        table = guarded[1, 2:7].copy_(torch.arange(5)).detach().requires_grad_()
        wild = [0, 4, 5, -1, -5, -6, 2**31 - 1, -(2**31), 2**32 + 1, -(2**63), 2**63 - 1]
        indices = torch.tensor(wild, device="cuda")
        got = values_of(lambda score, batch, head, q, k: score + table[indices[q]], 1, len(wild))
        assert got[0].tolist() == [0, 4, 4, 4, 0, 0, 4, 0, 4, 0, 4]
        gradient = torch.autograd.grad(got.sum(), table)[0]
        torch.testing.assert_close(gradient.cpu(), torch.tensor([5.0, 0, 0, 0, 6]))


@on([SM80])
def test_new_lengths_and_values_compile_nothing(target, caplog):
    def values(count, step):
        table = torch.arange(count, device="cuda") * step
        got = values_of(lambda score, batch, head, q, k: table[count - 1 - q] / step, 1, count)
        torch.testing.assert_close(got[0], torch.arange(count - 1.0, -1, -1, device="cuda"))

    with target.active():
        values(100, 0.5)
        with caplog.at_level(logging.INFO, "DotProductAttention"):
            values(300, 3.0)
    assert "Compiling" not in caplog.text
