"""Appending to a cache, against a loop over tokens. On a GPU this is the append kernel."""

import pytest
import torch

from te_attn._torch.inference.append import Pages, Rotary, Tokens, append
from te_attn.integrations.flash_attn import flash_attn_with_kvcache

E4M3 = torch.float8_e4m3fn
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def rotated(x, cos, sin, interleaved):
    pairs = x[..., : 2 * len(cos)].float()
    pairs = pairs.unflatten(-1, (-1, 2)) if interleaved else pairs.unflatten(-1, (2, -1)).mT
    first, second = pairs.unbind(-1)
    turned = torch.stack([first * cos - second * sin, first * sin + second * cos], -1)
    turned = (turned if interleaved else turned.mT).flatten(-2).to(x.dtype)
    return torch.cat([turned, x[..., 2 * len(cos) :]], -1)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("stored", [torch.bfloat16, E4M3])
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("angle_dtype", [torch.bfloat16, torch.float32])
def test_rotating_and_quantising(device, stored, interleaved, angle_dtype):
    torch.manual_seed(0)
    batch, rows, size = 35, 3, 136
    q, k, v = torch.randn(batch, rows, 8, size, device=device).bfloat16().split([4, 2, 2], 2)
    cos, sin = torch.randn(2, 12, 40, device=device).to(angle_dtype)
    table = torch.randperm(3 * batch, device=device).int().view(batch, 3)
    starts = torch.randint(10, (batch,), device=device).int()
    descales = torch.rand(2, batch, 2, device=device) / 100 if stored == E4M3 else (None, None)
    pools = torch.zeros(2, 3 * batch, 4, 2, size, device=device).to(stored)
    totals, expected = starts.new_empty(batch + 1), pools.float()
    rotary = Rotary(q, cos, sin, interleaved, True)
    new_q = append(Pages(*pools, table, *descales), Tokens(k, v, starts), rotary, totals)

    assert totals.tolist() == [0, *(starts + rows).cumsum(0).tolist()]
    for entry, start in enumerate(starts.tolist()):
        for row, at in enumerate(range(start, start + rows)):
            angles = cos[at].float(), sin[at].float(), interleaved
            assert torch.equal(new_q[entry, row], rotated(q[entry, row], *angles))
            pair = torch.stack([rotated(k[entry, row], *angles), v[entry, row]]).float()
            if stored == E4M3:
                pair = (pair / descales[:, entry, :, None]).clamp(-448, 448).to(E4M3).float()
            expected[:, table[entry, at // 4], at % 4] = pair
    assert torch.equal(pools.float(), expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("stored", [torch.float16, E4M3])
def test_sinks_with_the_callers_own_page_table(device, stored):
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 2, 1, 2, 32, device=device).half()
    pools, sink = torch.randn(2, 6, 4, 2, 32, device=device).to(stored), torch.randn(2).to(device)
    table = torch.tensor([[4, 0], [2, 5]], dtype=torch.int32, device=device)
    named = {"cache_seqlens": 6, "block_table": table, "learnable_sink": sink}
    out = flash_attn_with_kvcache(q, *pools, k, v, **named)

    keys, values = pools.float()[:, table].flatten(2, 3)[:, :, :7]
    assert torch.equal(keys[:, 6:], k.to(stored).float())
    scores = torch.einsum("bhd,bkhd->bhk", q[:, 0].float(), keys) / 32**0.5
    weights = torch.cat([scores, sink[:, None].expand(2, 2, 1)], -1).softmax(-1)[..., :-1]
    expected = torch.einsum("bhk,bkhd->bhd", weights, values)
    torch.testing.assert_close(out[:, 0].float(), expected, atol=4e-3, rtol=0)
