"""Partly used buffers, sinks, `out`, the padding helpers and FlashAttention-3's functions."""

import math

import pytest
import torch
from flash_attn_formula import each, formula

from te_attn.integrations import flash_attn as fa
from te_attn.integrations import flash_attn_3 as fa3

SETTINGS = {"softmax_scale": 0.3, "causal": True, "window_size": (6, -1), "softcap": 3.0}


@pytest.fixture
def ints(device):
    return lambda *values: torch.tensor(values, dtype=torch.int32, device=device)


def test_unpadding_attending_and_padding_again(randn, ints, assert_near):
    qkv = randn(3, 5, 3, 2, 16).requires_grad_()
    real = ints([0, 0, 1, 1, 1], [0, 0, 0, 0, 0], [1, 0, 1, 1, 1])
    tokens, indices, bounds, longest, used = fa.unpad_input(qkv, real)
    assert (bounds.tolist(), longest, used.tolist()) == ([0, 3, 3, 7], 4, [3, 0, 4])
    assert bounds.dtype == used.dtype == torch.int32
    out = fa.pad_input(fa.flash_attn_varlen_qkvpacked_func(tokens, bounds, longest), indices, 3, 5)
    expected = torch.zeros_like(out, dtype=torch.float64)
    for row in (0, 2):
        expected[row, real[row] == 1] = formula(*qkv[row, real[row] == 1].unbind(1))[0]
    assert_near(out, expected)
    assert_near(*(torch.autograd.grad(x.square().sum(), qkv)[0] for x in (out, expected)))


def test_unused_tokens_are_kept_and_not_counted():
    real, unused = torch.tensor([[[1, 0, 0], [1, 1, 0]], [[0, 1, 0], [0, 0, 0]]])
    tokens, _, bounds, longest, used = fa.unpad_input(torch.arange(6).view(2, 3), real, unused)
    assert tokens.tolist() == [0, 1, 3, 4]
    assert (bounds.tolist(), longest, used.tolist()) == ([0, 2, 4], 2, [1, 2])
    with pytest.raises(ValueError, match=r"attention_mask has shape \[2, 2\]; expected \[2, 3\]"):
        fa.unpad_input(torch.zeros(2, 3, 8), real[:, :2])


@pytest.mark.parametrize("leftpad", [None, (2, 0, 5)])
@pytest.mark.parametrize("used", [None, (9, 3, 14)])
def test_rows_outside_the_used_keys_are_never_read(used, leftpad, randn, ints, assert_near):
    q, kv, starts = randn(9, 4, 16), randn(40, 2, 2, 16), (0, 12, 20)
    spans = zip(starts, leftpad or (0, 0, 0), used or (12, 8, 20), strict=True)
    spans = [slice(start + begin, start + end) for start, begin, end in spans]
    stored = torch.full_like(kv, math.nan)
    for span in spans:
        stored[span] = kv[span]
    keys, values = stored.requires_grad_().unbind(1)
    extra = {"seqused_k": used and ints(*used), "leftpad_k": leftpad and ints(*leftpad)}
    lengths = ints(0, 4, 6, 9), ints(*starts, 40), 4, 20
    out = fa.flash_attn_varlen_func(q, keys, values, *lengths, causal=True, **extra)
    pieces = ([tensor[span] for span in spans] for tensor in (keys, values))
    expected = torch.cat(each(q.split([4, 2, 3]), *pieces, causal=True))
    assert_near(out, expected)
    assert_near(*(torch.autograd.grad(x.square().sum(), stored)[0] for x in (out, expected)))


@pytest.mark.parametrize("module", [fa, fa3], ids=["2", "3"])
def test_sinks_and_out(module, randn, ints, assert_near):
    q, k, v = randn(3, 2, 7, 4, 16)
    sink = randn(4).float().requires_grad_()
    settings = {"causal": True, "learnable_sink": sink}
    expected = torch.stack(each(q, k, v, **settings))
    actual = module.flash_attn_func(q, k, v, **settings)
    assert_near(*(torch.autograd.grad(x.square().sum(), sink)[0] for x in (actual, expected)))
    packed = (*(x.flatten(0, 1) for x in (q, k, v)), ints(0, 7, 14), ints(0, 7, 14), 7, 7)
    for function, inputs in [
        (module.flash_attn_func, (q, k, v)),
        (module.flash_attn_varlen_func, packed),
        (module.flash_attn_with_kvcache, (q, k, v)),
    ]:
        out = torch.empty_like(inputs[0])
        assert function(*inputs, **settings, out=out) is out
        assert_near(out.view_as(expected), expected)


def test_a_wrong_out_is_refused_before_the_cache_is_written():
    q, cache = torch.ones(1, 1, 2, 8), torch.zeros(1, 4, 2, 8)
    with pytest.raises(ValueError, match=r"out is torch.float32 of shape \[3, 1, 2, 8\]"):
        fa.flash_attn_with_kvcache(
            q, cache, cache, q, q, cache_seqlens=0, out=torch.empty(3, 1, 2, 8)
        )
    assert not cache.any()


def test_flash_attention_3_by_position(randn, assert_near):
    q, (k, v) = randn(1, 12, 4, 16), randn(2, 1, 9, 2, 16)
    ordered = 0.3, True, None, None, None, None, (6, -1), 0, 3.0, 1, None, False, 0, True
    out, lse = fa3.flash_attn_func(q, k, v, *ordered)
    expected, expected_lse = formula(q[0], k[0], v[0], **SETTINGS)
    assert_near(out[0], expected)
    assert_near(lse[0, :, 3:], expected_lse[:, 3:])
    assert (lse[0, :, :3] == -math.inf).all()


def test_flash_attention_3_leaves_zeros_in_unused_queries(randn, ints, assert_near):
    q, k, v = randn(3, 20, 4, 16)
    bounds = ints(0, 8, 20)
    out = fa3.flash_attn_varlen_func(
        q, k, v, bounds, bounds, 12, 12, ints(3, 10), ints(5, 11), 0.3, True
    )
    expected = torch.zeros_like(out, dtype=torch.float64)
    for queries, keys in [(slice(0, 3), slice(0, 5)), (slice(8, 18), slice(8, 19))]:
        expected[queries] = formula(q[queries], k[keys], v[keys], softmax_scale=0.3, causal=True)[0]
    assert_near(out, expected)


def test_flash_attention_3_appends_to_pages(randn, ints, assert_near):
    (q, k, v), caches = randn(3, 1, 2, 2, 16), randn(2, 4, 8, 2, 16)
    history = caches[:, [3, 1]].flatten(1, 2)[:, :11]
    out, lse, *_ = fa3.flash_attn_with_kvcache(
        q, *caches, k, v, None, None, None, ints(11), None, None, ints([3, 1]),
        **SETTINGS, return_softmax_lse=True,
    )  # fmt: skip
    keys, values = torch.cat([history[0], k[0]]), torch.cat([history[1], v[0]])
    for actual, expected in zip((out, lse), formula(q[0], keys, values, **SETTINGS), strict=True):
        assert_near(actual[0], expected)
    assert torch.equal(caches[0, 1, 3:5], k[0])


@pytest.mark.parametrize("by", ["page_table", "cache_batch_idx", None])
def test_flash_attention_3_takes_packed_queries_against_a_cache(by, randn, ints, assert_near):
    q, caches = randn(6, 4, 16), randn(2, 4, 8, 2, 16)
    pages = {"page_table": ints([3, 1], [0, 2]), "cache_batch_idx": ints(2, 0), None: ints(0, 1)}[
        by
    ]
    lengths = (13, 7) if by == "page_table" else (8, 3)
    out = fa3.flash_attn_with_kvcache(
        q,
        *caches,
        cache_seqlens=ints(*lengths),
        cu_seqlens_q=ints(0, 5, 6),
        max_seqlen_q=5,
        **({by: pages} if by else {}),
        **SETTINGS,
    )
    rows = caches[:, pages.view(2, -1)].flatten(2, 3)
    pieces = ([row[:n] for row, n in zip(side, lengths, strict=True)] for side in rows)
    assert_near(out, torch.cat(each(q.split([5, 1]), *pieces, **SETTINGS)))


@pytest.mark.parametrize("name", ["qv", "attention_chunk"])
def test_flash_attention_3_refuses_by_name(name):
    q, bounds = torch.zeros(1, 4, 2, 8), torch.tensor([0, 4])
    extra = {name: 2 if name == "attention_chunk" else q}
    for function, inputs in [
        (fa3.flash_attn_func, (q, q, q)),
        (fa3.flash_attn_varlen_func, (q[0], q[0], q[0], bounds, bounds, 4, 4)),
        (fa3.flash_attn_with_kvcache, (q, q, q)),
    ]:
        with pytest.raises(NotImplementedError, match=f"{name} is given"):
            function(*inputs, **extra)


@pytest.mark.parametrize("name", ["rotary_seqlens", "cu_seqlens_k_new", "cu_seqlens_q"])
def test_flash_attention_3_refuses_what_it_cannot_append(name):
    q = torch.zeros(1, 1, 2, 8)
    with pytest.raises(NotImplementedError, match=name):
        fa3.flash_attn_with_kvcache(q, q, q, q, q, cache_seqlens=0, **{name: torch.tensor([0, 1])})
