"""The drop-ins for flash-attn's functions, against its documented formula in float64."""

import math
from itertools import pairwise

import pytest
import torch
from flash_attn_formula import each, formula

from te_attn.integrations import flash_attn as fa

SETTINGS = {
    "plain": {},
    "causal": {"causal": True, "softmax_scale": 0.3},
    "left_window": {"window_size": (5, -1)},
    "right_window": {"window_size": (-1, 3), "softcap": 2.0},
    "causal_window": {"window_size": (5, 9), "causal": True},
    "alibi": {"alibi_slopes": torch.tensor([0.5, 0.2, 0.1, 0.0])},
}


@pytest.fixture(params=SETTINGS)
def settings(request, device):
    given = SETTINGS[request.param].items()
    return {name: x.to(device) if torch.is_tensor(x) else x for name, x in given}


def test_dense(settings, randn, assert_near, problems):
    q, kv, qkv = randn(2, 11, 4, 16), randn(2, 30, 2, 2, 16), randn(2, 30, 3, 4, 16)
    expected = torch.stack(each(q, *kv.unbind(2), **settings))
    assert_near(fa.flash_attn_func(q, *kv.unbind(2), **settings), expected)
    assert_near(fa.flash_attn_kvpacked_func(q, kv, **settings), expected)

    actual = fa.flash_attn_qkvpacked_func(qkv.requires_grad_(), **settings)
    expected = torch.stack(each(*qkv.unbind(2), **settings))
    assert_near(actual, expected)
    assert_near(*(torch.autograd.grad(out.square().sum(), qkv)[0] for out in (actual, expected)))


def test_varlen(settings, randn, device, assert_near, problems):
    cu_q, cu_k = torch.tensor([[0, 9, 9, 20], [0, 4, 10, 40]], dtype=torch.int32, device=device)
    q, kv, qkv = randn(20, 4, 16), randn(40, 2, 2, 16), randn(40, 3, 4, 16)

    def split(tensor, bounds):
        return [tensor[begin:end] for begin, end in pairwise(bounds.tolist())]

    k, v = kv.unbind(1)
    expected = torch.cat(each(split(q, cu_q), split(k, cu_k), split(v, cu_k), **settings))
    assert_near(fa.flash_attn_varlen_func(q, k, v, cu_q, cu_k, 11, 30, **settings), expected)
    assert_near(fa.flash_attn_varlen_kvpacked_func(q, kv, cu_q, cu_k, 11, 30, **settings), expected)
    expected = torch.cat(each(*(split(part, cu_k) for part in qkv.unbind(1)), **settings))
    assert_near(fa.flash_attn_varlen_qkvpacked_func(qkv, cu_k, 30, **settings), expected)


def test_varlen_with_pages(randn, device, assert_near, problems):
    cu_q, cu_k = torch.tensor([[0, 7, 10], [0, 300, 320]], dtype=torch.int32, device=device)
    table = torch.tensor([[2, 0], [1, 3]], dtype=torch.int32, device=device)
    q, (k, v) = randn(10, 4, 16), randn(2, 4, 256, 2, 16)
    out, lse, _ = fa.flash_attn_varlen_func(
        q, k, v, cu_q, cu_k, 7, 300, causal=True, return_attn_probs=True, block_table=table
    )
    keys, values = ([pages[table[0]].flatten(0, 1)[:300], pages[1, :20]] for pages in (k, v))
    assert_near(out, torch.cat(each(q.split([7, 3]), keys, values, causal=True)))
    assert lse.shape == (4, 10)


def test_the_log_sum_exp_of_an_empty_row_is_plus_infinity(randn, assert_near):
    q, k = randn(1, 9, 4, 16), randn(1, 6, 4, 16)
    out, lse, _ = fa.flash_attn_func(q, k, k, causal=True, return_attn_probs=True)
    assert (lse[..., :3] == math.inf).all() and (out[:, :3] == 0).all()
    assert_near(lse[0, :, 3:], formula(q[0], k[0], k[0], causal=True)[1][:, 3:])


def test_dropout_is_applied():
    q = torch.zeros(8, 64, 4, 64)
    weights = fa.flash_attn_func(q, q, torch.eye(64)[:, None].expand_as(q), 0.25)
    assert (weights == 0).float().mean().item() == pytest.approx(0.25, abs=0.01)


@pytest.mark.parametrize("storage", ["plain", "batch_idx", "leftpad", "leftpad_batch_idx", "pages"])
def test_cache(storage, settings, randn, device, assert_near, problems):
    def ints(*values):
        return torch.tensor(values, dtype=torch.int32, device=device)

    rows, begins, starts, extra = [0, 1], [0, 0], [14, 3], {}
    if "batch_idx" in storage:
        extra["cache_batch_idx"] = ints(*(rows := [2, 0]))
    if "leftpad" in storage:
        extra["cache_leftpad"] = ints(*(begins := [5, 1]))
    caches, q, new = randn(2, 3, 32, 2, 16), randn(2, 3, 4, 16), randn(2, 2, 3, 2, 16)
    expected = caches.clone()
    for index, (row, start) in enumerate(zip(rows, starts, strict=True)):
        expected[:, row, start : start + 3] = new[:, index]
    if storage == "pages":
        caches = caches.view(2, 6, 16, 2, 16).flip(1)
        extra["block_table"] = ints([5, 4], [3, 2])

    out = fa.flash_attn_with_kvcache(
        q, *caches, *new, cache_seqlens=ints(*starts), **extra, **settings
    )
    assert torch.equal(caches.flip(1).view_as(expected) if storage == "pages" else caches, expected)
    for index, (row, begin, start) in enumerate(zip(rows, begins, starts, strict=True)):
        seen = expected[:, row, begin : start + 3]
        assert_near(out[index], formula(q[index], *seen, **settings)[0])


def test_a_cache_is_read_whole_by_default():
    q, k, v = torch.randn(1, 1, 4, 16), *torch.randn(2, 1, 20, 2, 16)
    out, lse = fa.flash_attn_with_kvcache(q, k, v, return_softmax_lse=True)
    torch.testing.assert_close(
        (out[0].double(), lse[0].double()), formula(q[0], k[0], v[0]), rtol=0, atol=1e-5
    )


@pytest.mark.parametrize("interleaved", [True, False])
@pytest.mark.parametrize("causal", [True, False])
def test_rotary(interleaved, causal):
    angles = torch.rand(12, 3) * 6
    channels = torch.tensor([[0, 1], [2, 3], [4, 5]] if interleaved else [[0, 3], [1, 4], [2, 5]])

    def rotated(x, positions):
        turns = torch.exp(1j * angles[positions, None])
        x = x.clone()
        x[..., channels] = torch.view_as_real(torch.view_as_complex(x[..., channels]) * turns)
        return x

    (q, k, v), caches = torch.randn(3, 1, 2, 2, 8), torch.randn(2, 1, 12, 2, 8)
    out = fa.flash_attn_with_kvcache(
        q,
        *caches,
        k,
        v,
        angles.cos(),
        angles.sin(),
        7,
        causal=causal,
        rotary_interleaved=interleaved,
    )
    torch.testing.assert_close(caches[0, :, 7:9], rotated(k, [7, 8]))
    q = rotated(q, [7, 8] if causal else [7, 7])
    torch.testing.assert_close(out[0], formula(q[0], *caches[:, 0, :9], causal=causal)[0].float())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cache_seqlens": 7}, "cache_seqlens holds 7; expected 0 to 6"),
        ({"cache_seqlens": torch.tensor([0, -1])}, "cache_seqlens holds -1"),
        ({"cache_seqlens": None}, "cache_seqlens is None"),
        ({"v": torch.ones(2, 2, 1, 8)}, "v has shape"),
        ({"block_table": torch.zeros(3, 1, dtype=torch.int32)}, "block_table has shape"),
        ({"cache_leftpad": torch.zeros(3, dtype=torch.int32)}, "cache_leftpad has shape"),
        ({"block_table": torch.tensor([[0], [-1]])}, "holds -1 where a new token goes"),
        ({"cache_batch_idx": torch.tensor([0, 2**32])}, "where a new token goes"),
        ({"rotary_cos": torch.ones(2, 4), "rotary_sin": torch.ones(2, 4)}, "rotary_cos has 2 rows"),
        ({"alibi_slopes": torch.ones(5)}, "alibi_slopes has shape"),
        ({"q": torch.ones(2, 2, 3, 8)}, "heads"),
    ],
)
def test_a_refused_call_leaves_the_cache_intact(change, message):
    caches, new = torch.zeros(2, 2, 8, 2, 8), torch.ones(2, 2, 2, 8)
    arguments = {"q": new, "k": new, "v": new, "cache_seqlens": 1, **change}
    with pytest.raises(ValueError, match=message):
        fa.flash_attn_with_kvcache(k_cache=caches[0], v_cache=caches[1], **arguments)
    assert not caches.any()


@pytest.mark.parametrize("window", [torch.tensor([5, 2]), (torch.tensor(5), torch.tensor(2))])
def test_scalars_may_come_in_tensors(window):
    q = torch.randn(1, 12, 2, 8)
    plain = {"softmax_scale": 0.25, "softcap": 2.0, "window_size": (5, 2)}
    held = {
        "softmax_scale": torch.tensor(0.25),
        "softcap": torch.tensor(2.0),
        "window_size": window,
    }
    expected = formula(q[0], q[0], q[0], **plain)[0][None].float()
    torch.testing.assert_close(fa.flash_attn_func(q, q, q, torch.tensor(0.0), **held), expected)
    torch.testing.assert_close(fa.flash_attn_with_kvcache(q, q, q, **held), expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((0.125, True), "FlashAttention-2's, not 3's"),
        ((0.125, False), "FlashAttention-2's, not 3's"),
        ((0.0, None, (5, 0)), r"causal is \(5, 0\)"),
        ((0.0, None, 0.125), "causal is 0.125"),
    ],
)
def test_arguments_in_another_order_are_refused(arguments, message):
    q = torch.randn(1, 12, 2, 8)
    with pytest.raises(TypeError, match=message):
        fa.flash_attn_func(q, q, q, *arguments)


@pytest.mark.parametrize("bound", ["int", "tensor", "item"])
def test_varlen_compiles_whole(bound):
    def attend(qkv, cu):
        longest = 9 if bound == "int" else cu.diff().max()
        longest = longest.item() if bound == "item" else longest
        q, k, v = qkv.unbind(1)
        separate = fa.flash_attn_varlen_func(q, k, v, cu, cu, longest, longest, causal=True)
        return separate + fa.flash_attn_varlen_qkvpacked_func(qkv, cu, longest)

    torch.compiler.reset()
    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    compiled = torch._dynamo.config.patch(capture_scalar_outputs=bound == "item")(compiled)
    for bounds in ([0, 3, 12], [0, 8, 9, 14]):
        qkv = torch.randn(bounds[-1], 3, 2, 8, requires_grad=True)
        outs = [f(qkv, torch.tensor(bounds, dtype=torch.int32)) for f in (compiled, attend)]
        torch.testing.assert_close(*outs)
        torch.testing.assert_close(*(torch.autograd.grad(out.square().sum(), qkv) for out in outs))


@pytest.mark.parametrize(
    ("starts", "table", "written"),
    [
        ([7, 1], [[0, 1], [2, 3]], {7: (0, 0), 9: (1, 0), 10: (1, 1)}),
        ([8, 900], [[0, 1], [2, 3]], {}),
        ([-2, 1], [[0, 1], [2, 3]], {9: (1, 0), 10: (1, 1)}),
        ([3, 3], [[0, -1], [2, 4]], {3: (0, 0), 11: (1, 0)}),
    ],
)
def test_unread_places_outside_the_cache_are_not_written(starts, table, written, device, randn):
    """A GPU's values are never read, and nor are a compiled call's."""
    attend = fa.flash_attn_with_kvcache
    if device == "cpu":
        attend = torch.compile(attend, fullgraph=True, backend="eager")
    caches, (q, k, v) = randn(2, 4, 4, 2, 16), randn(3, 2, 2, 2, 16)
    expected = caches.clone().flatten(1, 2)
    for slot, token in written.items():
        expected[0, slot], expected[1, slot] = k[token], v[token]
    starts, table = (torch.tensor(x, dtype=torch.int32, device=device) for x in (starts, table))
    cos = q.new_ones(8, 8)
    out = attend(q, *caches, k, v, cos, 0 * cos, cache_seqlens=starts, block_table=table)
    assert torch.equal(caches.flatten(1, 2), expected)
    assert out.isfinite().all()
