"""Jagged nested tensors in the SDPA drop-in, against torch on each sequence alone."""

import pytest
import torch
from torch.nested import nested_tensor, nested_tensor_from_jagged
from torch.nn import functional
from torch.nn.functional import scaled_dot_product_attention as original

from te_attn.integrations.sdpa import patch, scaled_dot_product_attention

TOKENS = 30
# The offsets and the lengths, if there are gaps.
WHOLE, OTHER, GAPS = ([0, 5, 22, 30], None), ([0, 12, 13, 30], None), ([2, 9, 20, 28], [5, 11, 3])
CALLS = {
    "self": (WHOLE, WHOLE, 4, {}),
    "causal": (WHOLE, WHOLE, 4, {"is_causal": True, "scale": 0.4}),
    "cross": (WHOLE, OTHER, 2, {"enable_gqa": True, "is_causal": True}),
    "gaps": (GAPS, GAPS, 4, {}),
}


def as_tensors(rows, device):
    return [None if each is None else torch.tensor(each, device=device) for each in rows]


def sequences(values, offsets, lengths):
    lengths = lengths or torch.tensor(offsets).diff().tolist()
    pairs = zip(offsets, lengths, strict=False)
    return [values[start : start + length].transpose(0, 1) for start, length in pairs]


@pytest.mark.parametrize("name", CALLS)
def test_matches_torch(name, device, dtype, assert_near, problems):
    q_rows, kv_rows, kv_heads, keywords = CALLS[name]
    leaves = [
        torch.randn(TOKENS, heads, 16, device=device, dtype=dtype, requires_grad=True)
        for heads in (4, kv_heads, kv_heads)
    ]
    kv_side = as_tensors(kv_rows, device)
    sides = as_tensors(q_rows, device), kv_side, kv_side
    q, k, v = (
        nested_tensor_from_jagged(leaf, *side).transpose(1, 2)
        for leaf, side in zip(leaves, sides, strict=True)
    )
    out = scaled_dot_product_attention(q, k, v, **keywords)
    assert out.shape == q.shape and len(problems) == 1
    actual = torch.cat(sequences(out.transpose(1, 2).values(), *q_rows), 1)

    rows = zip(leaves, (q_rows, kv_rows, kv_rows), strict=True)
    alone = zip(*(sequences(leaf.double(), *each) for leaf, each in rows), strict=True)
    expected = torch.cat([original(*qkv, **keywords) for qkv in alone], 1)
    assert_near(actual, expected)
    dout = torch.randn_like(actual)
    gradients = (torch.autograd.grad(each, leaves, dout.to(each)) for each in (actual, expected))
    for pair in zip(*gradients, strict=True):
        assert_near(*pair)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_patched_block_trains(is_compiled, problems):
    projections = [torch.nn.Linear(32, 32) for _ in "qkv"]

    def block(x):
        qkv = [projection(x).unflatten(-1, (4, 8)).transpose(1, 2) for projection in projections]
        return x + functional.scaled_dot_product_attention(*qkv).transpose(1, 2).flatten(-2)

    def step(function, x):
        values = function(x).values()
        return values, torch.autograd.grad(
            values.sin().sum(), [each.weight for each in projections]
        )

    ours = torch.compile(block, fullgraph=True, backend="aot_eager") if is_compiled else block
    for lengths in ((3, 9, 5), (2, 14, 1), (20, 4, 4, 2)):
        x = nested_tensor([torch.randn(length, 32) for length in lengths], layout=torch.jagged)
        expected = step(block, x)
        with patch():
            torch.testing.assert_close(step(ours, x), expected)
    assert [problem.seq_q for problem in problems] == [9, 14, 20]


def test_other_nested_calls_are_refused():
    def jagged(offsets, heads=4):
        values = torch.zeros(TOKENS, heads, 8)
        return nested_tensor_from_jagged(values, torch.tensor(offsets)).transpose(1, 2)

    q = jagged(WHOLE[0])
    with pytest.raises(TypeError, match=r"key has layout torch\.strided"):
        scaled_dot_product_attention(q, *torch.zeros(2, 3, 4, 5, 8))
    with pytest.raises(ValueError, match="axis 1 is ragged"):
        scaled_dot_product_attention(q.transpose(1, 2), q, q)
    with pytest.raises(ValueError, match="expected shared offsets"):
        scaled_dot_product_attention(q, q, jagged(OTHER[0]))
    with pytest.raises(ValueError, match="enable_gqa"):
        scaled_dot_product_attention(q, *[jagged(WHOLE[0], 2)] * 2)
    with pytest.raises(ValueError, match="attn_mask is given"):
        scaled_dot_product_attention(q, q, q, torch.zeros(1))
