"""Flash's 8-bit kernels, against float64 on the values that their inputs stand for."""

import math
from itertools import product

import pytest
import torch

import te_attn
from harness.quantizer import quantized_keys, quantized_queries
from te_attn._core import extension
from te_attn.integrations.flash_attn import flash_attn_with_kvcache

pytestmark = pytest.mark.gpu
E4M3 = torch.float8_e4m3fn
DESCALES = ("q_descale", "k_descale", "v_descale")
ROUNDING = 0.005  # of a bfloat16 result, with room to spare


@pytest.fixture(autouse=True)
def _needs_nvrtc():
    major, minor = torch.cuda.get_device_capability()
    if "flash_nvrtc" not in extension.built_parts(10 * major + minor):
        pytest.skip("the 8-bit kernels need NVRTC")
    torch.manual_seed(0)


@pytest.fixture
def hopper():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device="cuda").to(dtype)


def in_e4m3(batch, rows, heads, size, kv_heads):
    """Stored values, their descales [batch, kv_heads], and what the two stand for."""
    stored = (60 * torch.randn(batch, rows, heads, size, device="cuda")).to(E4M3)
    descale = (torch.rand(batch, kv_heads, device="cuda") + 0.5) / 60
    by_head = descale.repeat_interleave(heads // kv_heads, 1)[:, None, :, None]
    return stored, descale, stored.double() * by_head


def totals(lengths):
    return torch.tensor([0, *lengths], device="cuda").cumsum(0).int()


def exact(q, k, v, **keywords):
    keywords = {"qkv_format": "bshd", **keywords, "backend": "unfused"}
    return te_attn.attention(q.double(), k.double(), v.double(), **keywords)


def flash(q, k, v, **keywords):
    return te_attn.attention(q, k, v, **{"qkv_format": "bshd", **keywords, "backend": "flash"})


def error(actual, expected):
    return float((actual.double().view_as(expected) - expected).norm() / expected.norm())


def packed(x, lengths):
    rows = [x.view(torch.uint8)[entry, :length] for entry, length in enumerate(lengths)]
    return torch.cat(rows).view(x.dtype)


def features(name, heads, rows, keys):
    bias = {"core_attention_bias_type": "post_scale_bias"}
    return {
        "full": {"attn_mask_type": "no_mask"},
        "causal": {"attn_mask_type": "causal_bottom_right"},
        "window": {"attn_mask_type": "causal_bottom_right", "window_size": (200, 0)},
        "softcap": {"attn_mask_type": "causal_bottom_right", "softcap": 3.0},
        "sink": {"attn_mask_type": "causal_bottom_right", "softmax_offset": 4 + normal(heads)},
        "alibi": {"attn_mask_type": "causal_bottom_right", "core_attention_bias_type": "alibi"},
        "bias": {**bias, "core_attention_bias": normal(1, heads, rows, keys)},
        "mask": {"attn_mask_type": "arbitrary", "attention_mask": normal(rows, keys) > 0},
    }[name]


@pytest.mark.parametrize(
    ("rows", "sizes", "feature"),
    [
        *product(
            (1, 7), [(128, 128)], ("causal", "window", "softcap", "sink", "alibi", "bias", "mask")
        ),
        *product([1], ((48, 64), (192, 128), (576, 512)), ["causal"]),
        *product([300], ((48, 64), (128, 128), (192, 128), (576, 512)), ["causal"]),
    ],
)
def test_a_cache_with_16_bit_queries(rows, sizes, feature):
    q, keywords = normal(3, rows, 8, sizes[0]), features(feature, 8, rows, 1500)
    (k, k_descale, real_k), (v, v_descale, real_v) = (in_e4m3(3, 1500, 2, d, 2) for d in sizes)
    out, lse = flash(q, k, v, k_descale=k_descale, v_descale=v_descale, return_lse=True, **keywords)
    expected, expected_lse = exact(q, real_k, real_v, return_lse=True, **keywords)
    assert error(out, expected) < ROUNDING
    torch.testing.assert_close(lse.double(), expected_lse, atol=2e-3, rtol=0)


@pytest.mark.parametrize("rows", [1, 5, 130])
@pytest.mark.parametrize("page_size", [1, 16, 128])
@pytest.mark.parametrize("q_dtype", [torch.bfloat16, E4M3])
def test_pages_with_nan_past_each_end(rows, page_size, q_dtype):
    lengths, size = [2048, 131, 777], 128
    q, q_descale, real_q = in_e4m3(3, rows, 8, size, 2)
    descales = {"q_descale": q_descale}
    if q_dtype != E4M3:
        q = real_q = real_q.to(q_dtype)
    order = torch.randperm(3 * 2048 // page_size, device="cuda")
    pools, reals = [], []
    for name in DESCALES[1:]:
        stored, descales[name], real = in_e4m3(3, 2048, 2, size, 2)
        bits = stored.view(torch.uint8)
        for entry, length in enumerate(lengths):
            bits[entry, length:] = 0x7F
        pools.append(bits.view(-1, page_size, 2, size)[order].view(E4M3)), reals.append(real)
    ends, table = totals(lengths), order.argsort().int().view(3, -1)
    with te_attn.use_backend("flash"):
        out = flash_attn_with_kvcache(
            q, *pools, cache_seqlens=ends.diff(), block_table=table, causal=True, **descales
        )
    masking = {"attn_mask_type": "padding_causal_bottom_right", "cu_seqlens_kv": ends}
    assert error(out, exact(real_q, *reals, **masking)) < ROUNDING


@pytest.mark.parametrize(
    ("dtype", "gain"),
    [(torch.bfloat16, 2.0**-70), (torch.bfloat16, 2.0**70), (torch.float16, 2.0**12)],
)
def test_very_small_and_very_large_queries(dtype, gain):
    q, (k, _, _), (v, _, _) = normal(1, 1, 4, 128), *(in_e4m3(1, 900, 1, 128, 1) for _ in "kv")
    descale = torch.tensor(1 / 60 / gain, device="cuda")
    out = flash(q.to(dtype) * gain, k, v, k_descale=descale, attn_mask_type="no_mask")
    assert error(out, exact(q, k.double() / 60, v, attn_mask_type="no_mask")) < ROUNDING


@pytest.mark.parametrize("rows", [1, 300])
def test_every_e4m3_value_is_read_exactly(rows):
    """With one key the output is its value, and NaN stays NaN."""
    v = torch.arange(256, device="cuda").to(torch.uint8).view(E4M3).view(1, 1, 2, 128)
    k = torch.zeros_like(v.view(torch.uint8)).view(E4M3)
    out = flash(normal(1, rows, 2, 128), k, v, attn_mask_type="no_mask")
    torch.testing.assert_close(out[0, -1], v.bfloat16().flatten(), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("sizes", "feature"),
    [
        *[((128, 128), name) for name in ("full", "causal", "window", "softcap", "sink", "bias")],
        *[(sizes, "causal") for sizes in ((64, 64), (96, 80), (192, 128), (256, 256))],
    ],
)
def test_e4m3_inputs(sizes, feature):
    shapes = (1100, 16, sizes[0]), (1333, 4, sizes[0]), (1333, 4, sizes[1])
    stored, descales, real = zip(*(in_e4m3(3, *shape, 4) for shape in shapes), strict=True)
    keywords = features(feature, 16, 1100, 1333)
    out = flash(*stored, **dict(zip(DESCALES, descales, strict=True)), **keywords)
    assert out.dtype == torch.bfloat16
    assert error(out, exact(*real, **keywords)) < ROUNDING


def test_packed_e4m3_inputs():
    lengths = [700, 0, 1, 2500, 129]
    made = [in_e4m3(5, 2500, heads, 128, 2) for heads in (8, 2, 2)]
    stored, descales, real = zip(*made, strict=True)
    keywords = {"qkv_format": "thd", "attn_mask_type": "padding_causal"}
    keywords.update(cu_seqlens_q=totals(lengths), cu_seqlens_kv=totals(lengths))
    named = dict(zip(DESCALES, descales, strict=True))
    out = flash(*(packed(x, lengths) for x in stored), **named, **keywords)
    assert error(out, exact(*(packed(x, lengths) for x in real), **keywords)) < ROUNDING


@pytest.mark.parametrize("layout", ["one buffer", "unaligned"])
def test_e4m3_inputs_with_other_strides(layout):
    buffer = normal(2, 900, 3, 16, 128 if layout == "one buffer" else 131, dtype=E4M3)[..., -128:]
    out = te_attn.attention(qkv_layer=buffer, qkv_format="bshd", backend="flash")
    assert error(out, exact(*buffer.unbind(2))) < ROUNDING


@pytest.mark.parametrize("keys_are", ["random", "equal"])
@pytest.mark.parametrize("inputs", ["e4m3", "cache", "quantised"])
def test_constant_values_do_not_drift_over_128k_keys(keys_are, inputs):
    q = normal(1, 1 if inputs == "cache" else 4096, 8, 128)
    k = normal(1, 1 << 17, 1, 128) * (keys_are == "random")
    q, k, v = q.to(E4M3) if inputs == "e4m3" else q, k, torch.ones_like(k)
    if inputs != "quantised":
        k, v = k.to(E4M3), v.to(E4M3)
    out = flash(q, k, v, attn_mask_type="no_mask", fp8=inputs == "quantised")
    assert (out.float() - 1).abs().max() < 0.01


def quantising(q, k, v, sink=None, **keywords):
    """Through the module, which tells whether 8 bits were used."""
    named = {"softmax_type": "vanilla" if sink is None else "learnable", "qkv_format": "bshd"}
    sizes = k.size(-1), v.size(-1)
    module = te_attn.DotProductAttention(q.size(-2), sizes, k.size(-2), fp8=True, **named)
    module.softmax_offset = None if sink is None else torch.nn.Parameter(sink)
    out = module(q, k, v, **keywords)
    assert module.last_selection.uses_fp8, module.last_selection
    return out


def awkward(data, q, k):
    if data == "offset keys":
        k[..., [3, 40, 41, 99]] += 50
    return 4 * q if data == "sharp" else q, k


@pytest.mark.parametrize(
    ("data", "bound"), [("normal", 0.02), ("offset keys", 0.02), ("sharp", 0.045)]
)
def test_quantising(hopper, data, bound):
    q, k = awkward(data, normal(1, 8192, 4, 128), normal(1, 8192, 1, 128))
    v = normal(1, 8192, 1, 128)
    out = quantising(q, k, v)
    assert error(out, exact(q, k, v)) < bound
    assert error(out, exact(quantized_queries(q), quantized_keys(k), v)) < ROUNDING


@pytest.mark.parametrize(
    ("sizes", "feature", "dtype"),
    [
        ((120, 128), "full", torch.float16),
        ((128, 128), "sink", torch.bfloat16),
        ((192, 128), "causal", torch.bfloat16),
        ((256, 256), "causal", torch.bfloat16),
        ((256, 256), "softcap", torch.bfloat16),
    ],
)
def test_quantising_with_features(hopper, sizes, feature, dtype):
    """Keys have a mean, which sinks and softcap would notice if it were dropped."""
    q, k = normal(2, 5001, 4, sizes[0], dtype=dtype), 1 + normal(2, 9001, 1, sizes[0], dtype=dtype)
    v, keywords = normal(2, 9001, 1, sizes[1], dtype=dtype), features(feature, 4, 1, 1)
    expected = exact(q, k, v, **keywords)
    assert (
        error(quantising(q, k, v, keywords.pop("softmax_offset", None), **keywords), expected)
        < 0.02
    )


def test_quantising_keeps_sequences_and_padding_apart(hopper):
    lengths, starts = [9000, 0, 77, 7001], totals([9003, 5, 130, 7050])
    keywords = {"qkv_format": "thd", "attn_mask_type": "padding_causal"}
    keywords.update(cu_seqlens_q=totals(lengths), cu_seqlens_kv=totals(lengths))
    keywords.update(cu_seqlens_q_padded=starts, cu_seqlens_kv_padded=starts)
    q, k, v = (normal(int(starts[-1]), heads, 128) for heads in (4, 1, 1))
    out = quantising(q, k, v, **keywords)
    assert error(out, exact(q, k, v, **keywords)) < 0.02
    for x in (q, k, v):
        x[9000:9138] = math.nan
    again = quantising(q, k, v, **keywords)
    assert torch.equal(again[:9008], out[:9008]) and torch.equal(again[9138:], out[9138:])


@pytest.mark.parametrize("data", ["normal", "offset keys"])
def test_gradients_after_quantising(hopper, data):
    q, k = awkward(data, normal(1, 8192, 4, 128), normal(1, 8192, 1, 128))
    inputs = [x.requires_grad_() for x in (q, k, normal(1, 8192, 1, 128))]
    dout = normal(1, 8192, 4 * 128)
    actual = torch.autograd.grad(quantising(*inputs), inputs, dout)
    expected = torch.autograd.grad(exact(*inputs), inputs, dout.double())
    in_16_bits = torch.autograd.grad(flash(*inputs), inputs, dout)
    for ours, right, usual in zip(actual, expected, in_16_bits, strict=True):
        assert error(ours, right.double()) < 0.025 + 2 * error(usual, right.double())
