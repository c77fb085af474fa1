"""Bad arguments are named before anything runs, and harmless variations are accepted."""

import copy
import io
import pickle
import re
import sys
import warnings

import pytest
import torch

import te_attn
from te_attn._torch.op.plan import Plan

B, S, H, D = 2, 6, 4, 8


def zeros(*shape, dtype=torch.float32, **keywords):
    return torch.zeros(shape, dtype=dtype, **keywords)


def hidden(*shape):
    return zeros(*shape, dtype=torch.bool)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def call(**changes):
    generator = torch.Generator().manual_seed(0)
    shape = (B * S, H, D) if changes.get("qkv_format") == "thd" else (B, S, H, D)
    names = ("query_layer", "key_layer", "value_layer")
    tensors = {name: torch.randn(shape, generator=generator) for name in names}
    return te_attn.attention(**{"qkv_format": "bshd", **tensors, **changes})


THD = {
    "qkv_format": "thd",
    "attn_mask_type": "padding",
    "cu_seqlens_q": ints(0, 5, 12),
    "cu_seqlens_kv": ints(0, 5, 12),
}
PADDING = {"attn_mask_type": "padding"}
ARBITRARY = {"attn_mask_type": "arbitrary"}
BIASED = {"core_attention_bias_type": "post_scale_bias"}
ALIBI = {"core_attention_bias_type": "alibi"}
NO_KV = {"key_layer": None, "value_layer": None}

# The argument to be named, its value, what the call needs besides, and what the message must hold.
BAD_VALUES = [
    ("query_layer", zeros(B, S, H * D), {}, "[2, 6, 32]"),
    ("query_layer", zeros(B, S, 0, D), {}, "at least 1"),
    ("key_layer", zeros(B, S, H, 16), {}, "head size 16"),
    ("key_layer", zeros(B, S, 3, D), {"value_layer": zeros(B, S, 3, D)}, "3 heads"),
    ("key_layer", zeros(3, S, H, D), {"value_layer": zeros(3, S, H, D)}, "batch of 3"),
    ("key_layer", zeros(B, S, H, D, device="meta"), {}, "meta"),
    ("value_layer", zeros(B, 5, H, D), {}, "[2, 5, 4, 8]"),
    ("qkv_format", "bhsd", {}, "'bhsd'"),
    ("attn_mask_type", "sliding", {}, "'sliding'"),
    ("attn_mask_type", "causal", THD, "'padding_causal'"),
    ("attention_type", "mixed", {}, "'mixed'"),
    ("window_size", (-2, 0), {}, "-2"),
    ("window_size", (-1, 3), {}, "(-1, 3)"),
    ("window_size", (3, -1), {"attn_mask_type": "no_mask"}, "sys.maxsize"),
    ("attention_mask", None, PADDING, "cu_seqlens_q"),
    ("attention_mask", None, ARBITRARY, "tensor"),
    ("attention_mask", hidden(B, 1, S, S), PADDING, "'arbitrary'"),
    ("attention_mask", hidden(B, 1, 1, 5), PADDING, "[2, 1, 1, 6]"),
    ("attention_mask", [hidden(B, S)] * 3, PADDING, "3 items"),
    ("attention_mask", hidden(B, 3, S, S), ARBITRARY, "[2, 4, 6, 6]"),
    ("attention_mask", hidden(1, 1, 1, S, S), ARBITRARY, "[1, 1, 1, 6, 6]"),
    ("cu_seqlens_q", None, THD, "None"),
    ("cu_seqlens_q", ints(0, 6), PADDING, "[3]"),
    ("cu_seqlens_kv", ints(0, 12), THD, "[3]"),
    ("cu_seqlens_q_padded", ints(0, 12), THD, "[3]"),
    ("cu_seqlens_kv_padded", ints(0, 6, 12), PADDING, "'thd'"),
    ("max_seqlen_q", -1, THD, "-1"),
    ("core_attention_bias_type", "relative", {}, "'relative'"),
    ("core_attention_bias", zeros(B, H, S, S), {}, "'no_bias'"),
    ("core_attention_bias", zeros(B, H, S, S), ALIBI, "'alibi'"),
    ("core_attention_bias", None, BIASED, "None"),
    ("core_attention_bias", zeros(H, S, S), BIASED, "four axes"),
    ("core_attention_bias", zeros(B, H, S, 5), BIASED, "[2, 4, 6, 5]"),
    ("core_attention_bias", zeros(1, H, 6, 6), THD | BIASED | {"max_seqlen_q": 7}, "[2, 4, 7, 6]"),
    ("alibi_slopes", zeros(H), {}, "'no_bias'"),
    ("alibi_slopes", zeros(3), ALIBI, "[3]"),
    ("alibi_slopes", zeros(H, requires_grad=True), ALIBI, "gradient"),
    ("attention_dropout", 1.0, {}, "1.0"),
    ("attention_dropout", -0.1, {}, "-0.1"),
    ("softmax_scale", float("nan"), {}, "nan"),
    ("softcap", -1.0, {}, "-1.0"),
    ("softmax_offset", zeros(1, H), {}, "[1, 4]"),
    ("query_layer", zeros(B, S, H, D), NO_KV | {"qkv_layer": zeros(B, S, 3, H, D)}, "qkv_layer"),
    ("kv_layer", zeros(B, S, H, 2, D), NO_KV, "[batch, seq, 2, heads, head size]"),
    ("qkv_interleave_dim", 2, NO_KV | {"kv_layer": zeros(B, S, 2, H, D)}, "-3 or -2"),
    ("backend", "triton", {}, "'triton'"),
]
BAD_TYPES = [
    ("query_layer", None, {}, "None"),
    ("query_layer", zeros(B, S, H, D, dtype=torch.int32), {}, "int32"),
    ("key_layer", [[1.0]], {}, "list"),
    ("value_layer", zeros(B, S, H, D, dtype=torch.float16), {}, "float16"),
    ("attn_mask_type", None, {}, "None"),
    ("window_size", 4, {}, "pair"),
    ("window_size", (1.5, 0), {}, "1.5"),
    ("attention_mask", zeros(B, 1, 1, S), PADDING, "float32"),
    ("attention_mask", zeros(S, S, dtype=torch.int64), ARBITRARY, "int64"),
    ("cu_seqlens_q", [0, 5, 12], THD, "list"),
    ("cu_seqlens_kv", zeros(3), THD, "float32"),
    ("max_seqlen_kv", 7.5, THD, "7.5"),
    ("core_attention_bias", hidden(B, H, S, S), BIASED, "bool"),
    ("softmax_scale", torch.tensor(0.5), {}, "tensor"),
    ("attention_dropout", "0.1", {}, "'0.1'"),
    ("softmax_scale", True, {}, "True"),
    ("softmax_scale", False, {}, "False"),
    ("softcap", True, {}, "True"),
    ("window_size", (True, False), {}, "True"),
    ("max_seqlen_q", True, THD, "True"),
    ("max_seqlen_kv", torch.tensor(True), THD, "True"),
]


@pytest.mark.parametrize(
    ("error", "name", "value", "others", "detail"),
    [(ValueError, *row) for row in BAD_VALUES] + [(TypeError, *row) for row in BAD_TYPES],
    ids=[row[0] for row in BAD_VALUES + BAD_TYPES],
)
def test_bad_argument_is_named_before_anything_runs(
    monkeypatch, error, name, value, others, detail
):
    call()  # a cached plan must not let a bad call through
    monkeypatch.setattr(Plan, "run", lambda *_: pytest.fail("the call went ahead"))
    with pytest.raises(error) as raised:
        call(**others | {name: value})
    message = str(raised.value)
    assert message.startswith(name) and detail in message and "expect" in message


LEFT_PADDED = torch.arange(S) < torch.tensor([[0], [2]])
RIGHT_PADDED = torch.arange(S) >= torch.tensor([[6], [4]])
LENGTHS = {"cu_seqlens_q": ints(0, 6, 10), "cu_seqlens_kv": ints(0, 6, 10)}
FUTURE = torch.ones(S, S, dtype=torch.bool).triu(1)


@pytest.mark.parametrize(
    ("variation", "plain"),
    [
        ({"window_size": [2, 0]}, {"window_size": (2, 0)}),
        ({"window_size": [-1, 0]}, {}),
        ({"window_size": (sys.maxsize, 0), "attn_mask_type": "no_mask"}, {}),
        ({"qkv_format": "BSHD", "attn_mask_type": "Causal", "backend": "Auto"}, {}),
        ({"core_attention_bias_type": "ALiBi"}, ALIBI),
        ({"softmax_scale": 1, "softcap": 0}, {"softmax_scale": 1.0}),
        (
            {"attn_mask_type": "causal,padding", "attention_mask": LEFT_PADDED},
            {"attn_mask_type": "padding_causal", "attention_mask": LEFT_PADDED[:, None, None]},
        ),
        (
            PADDING | {"attention_mask": [LEFT_PADDED[1:], LEFT_PADDED[1:]]},
            PADDING | {"attention_mask": LEFT_PADDED[1:].repeat(B, 1)},
        ),
        (PADDING | LENGTHS | {"attention_mask": LEFT_PADDED}, PADDING | LENGTHS),
        (PADDING | {"cu_seqlens_q": ints(0, 6, 10).long()}, PADDING | LENGTHS),
        (LENGTHS, LENGTHS | {"attn_mask_type": "padding_causal"}),
        (THD | {"max_seqlen_q": torch.tensor(7), "max_seqlen_kv": 64}, THD),
        (THD | {"max_seqlen_q": sys.maxsize, "max_seqlen_kv": 2**70}, THD),
        ({"attention_dropout": False, "softcap": False}, {}),
        (
            ARBITRARY | {"attention_mask": te_attn.prepare_mask(FUTURE)},
            ARBITRARY | {"attention_mask": FUTURE[None, None]},
        ),
        (
            BIASED | {"core_attention_bias": FUTURE[None, None].double()},
            BIASED | {"core_attention_bias": FUTURE[None, None].float()},
        ),
    ],
)
def test_harmless_variation_is_accepted(variation, plain):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        torch.testing.assert_close(call(**variation), call(**plain))


@pytest.mark.parametrize(
    ("mask_type", "given", "used"),
    [
        ("causal", (-1, -1), (-1, 0)),
        ("causal", (2, 3), (2, 0)),
        ("causal", (2, -1), (2, 0)),
        ("no_mask", (-1, 0), (-1, -1)),
    ],
)
def test_window_that_contradicts_the_mask_type_is_changed_with_a_warning(mask_type, given, used):
    with pytest.warns(UserWarning, match=re.escape(f"{given} is taken as {used}")) as caught:
        out = call(attn_mask_type=mask_type, window_size=given)
    assert caught[0].filename == __file__
    assert torch.equal(out, call(attn_mask_type=mask_type, window_size=used))


def test_results_come_in_order_with_their_shapes():
    out, lse, max_logit = call(return_lse=True, return_max_logit=True)
    assert (out.shape, lse.shape, max_logit.shape) == ((B, S, H * D), (B, H, S), (H,))
    assert call(**THD, return_lse=True)[1].shape == (H, B * S)


def test_output_may_be_changed_in_place():
    out = call(query_layer=torch.randn(B, S, H, D, requires_grad=True))
    assert out.mul_(2).requires_grad


def test_mask_changed_before_the_backward_is_an_error():
    mask = FUTURE.clone()
    out = call(query_layer=zeros(B, S, H, D, requires_grad=True), attention_mask=mask, **ARBITRARY)
    mask.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_prepared_mask_serves_many_layers_until_it_changes(device):
    mask = torch.rand(200, 200, device=device) < 0.5
    prepared = te_attn.prepare_mask(mask)
    for heads in (1, 3):
        layer = te_attn.DotProductAttention(heads, 64, attn_mask_type="arbitrary", backend="flash")
        qkv = torch.randn(3, 200, 2, heads, 64, device=device).bfloat16()
        assert torch.equal(layer(*qkv, prepared), layer(*qkv, mask))
    assert (prepared._packed is not None) == (device == "cuda")
    mask[0] = False
    with pytest.raises(ValueError, match="changed in place after prepare_mask"):
        layer(*qkv, prepared)


@pytest.mark.parametrize("backend", ["flash", "unfused"])
def test_tensors_whose_memory_is_not_their_values(backend):
    """torch negates the imaginary part of a conjugate lazily, and so makes sgn's zero gradient."""
    q, k, dout = torch.randn(3, S, B, H, D, dtype=torch.complex64).conj().imag
    dout = dout.flatten(-2)

    def results(q, k, dout):
        out = te_attn.attention(q := q.detach().requires_grad_(), k, k, backend=backend)
        zeros = torch.autograd.grad(out.sgn(), q, dout, retain_graph=True)[0]
        assert not zeros.any()
        return out, torch.autograd.grad(out, q, dout)[0]

    assert q.is_neg() and dout.is_neg()
    torch.testing.assert_close(results(q, k, dout), results(q + 0, k + 0, dout + 0))


@pytest.mark.parametrize(
    ("keywords", "first", "second"),
    [
        (lambda value: {"window_size": (value, 0)}, 1, 3),
        (lambda value: {"return_lse": value}, False, True),
        (lambda value: THD | {"window_size": (value, value)}, 1, 3),
    ],
)
def test_option_held_in_a_tensor_is_read_at_each_call(keywords, first, second):
    held = torch.tensor(first)
    for _ in range(2):
        torch.testing.assert_close(call(**keywords(held)), call(**keywords(first)))
    torch.testing.assert_close(call(**keywords(held.fill_(second))), call(**keywords(second)))


def test_fractional_window_is_refused_though_it_equals_a_known_one():
    call(window_size=(7, 0))
    with pytest.raises(TypeError, match="expected an integer"):
        call(window_size=(7.0, 0))


@pytest.mark.parametrize("keywords", [THD, PADDING], ids=["thd", "bshd"])
@pytest.mark.parametrize("excess", [2**32, -(2**32)])
def test_checked_lengths_do_not_wrap_around(monkeypatch, keywords, excess):
    monkeypatch.setenv("TE_ATTN_CHECK", "1")
    with pytest.raises(ValueError, match=r"^cu_seqlens_q"):
        call(**keywords | {"cu_seqlens_q": torch.tensor([0, 5, 10 + excess])})


def saved_and_loaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), saved_and_loaded]
)
def test_copy_of_a_prepared_mask_serves_until_it_changes(duplicate, device):
    mask = torch.ones(40, 40, dtype=torch.bool, device=device).triu_(1).tril_(9).tril_(8)
    qkv = torch.randn(3, 40, 2, 2, 64, device=device).bfloat16()
    mask, prepared = duplicate((mask, te_attn.prepare_mask(mask)))
    expected = te_attn.attention(*qkv, mask, **ARBITRARY)
    assert torch.equal(te_attn.attention(*qkv, prepared, **ARBITRARY), expected)
    prepared._mask.zero_()
    with pytest.raises(ValueError, match="changed in place"):
        te_attn.attention(*qkv, prepared, **ARBITRARY)
