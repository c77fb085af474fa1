"""NaN reaches the results that depend on it, and no others."""

import pytest
import torch

import te_attn
from harness import targets
from te_attn.integrations.flash_attn import flash_attn_with_kvcache

host_and_unfused = targets.on([targets.UNFUSED_CPU, targets.FLASH_CPU, targets.UNFUSED_GPU])


@targets.on(targets.OWN_BACKENDS)
@pytest.mark.parametrize("key", [0, 17, 99])
def test_nan_key_shows_in_its_heads_max_logit(target, key):
    q, k, v = torch.randn(3, 100, 1, 2, 16, dtype=torch.bfloat16, device=target.device)
    k[key, 0, 1, 3] = torch.nan
    with target.active():
        _, max_logit = te_attn.attention(q, k, v, return_max_logit=True)
    assert max_logit.isnan().tolist() == [False, True]


@pytest.mark.parametrize("left", [100, 300])
@targets.on(targets.OWN_BACKENDS)
def test_freed_pages_behind_a_window_are_not_read(target, left):
    q = torch.randn(1, 1, 2, 16, dtype=torch.bfloat16, device=target.device)
    caches = torch.randn(2, 29, 16, 2, 16, dtype=torch.bfloat16, device=target.device)
    keywords = {"cache_seqlens": 450, "window_size": (left, 0), "causal": True}
    table = torch.arange(29, device=target.device)[None]
    with target.active():
        expected = flash_attn_with_kvcache(q, *caches, block_table=table, **keywords)
        caches[:, : (449 - left) // 16] = torch.nan
        out = flash_attn_with_kvcache(q, *caches, block_table=table, **keywords)
    assert torch.equal(out, expected)


@host_and_unfused
@pytest.mark.parametrize(
    ("keywords", "unseen"),
    [
        ({"attn_mask_type": "causal_bottom_right", "window_size": (10, 0)}, slice(85)),
        ({"attn_mask_type": "causal"}, slice(5, None)),
    ],
    ids=["behind", "ahead"],
)
def test_keys_outside_every_window_are_not_read(target, keywords, unseen):
    q = torch.randn(5, 2, 2, 16, device=target.device, requires_grad=True)
    kv = torch.randn(2, 100, 2, 2, 16, device=target.device)

    def attend(q, kv):
        return te_attn.attention(q, *kv, **keywords)

    def results(kv):
        out = attend(q, kv := kv.clone().requires_grad_())
        found = [out, *torch.autograd.grad(out.square().sum(), (q, kv))]
        if target.backend == "unfused":
            found += torch.func.jvp(lambda q: attend(q, kv), (q,), (q,))
        return found

    with target.active():
        expected = results(kv)
        kv[:, unseen] = torch.nan
        torch.testing.assert_close(results(kv), expected)
