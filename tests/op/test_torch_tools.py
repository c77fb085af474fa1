"""`FlopCounterMode` counts a call, and `fx.symbolic_trace` records it."""

import pickle
from contextlib import nullcontext

import pytest
import torch
from torch import fx, nn
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count, sdpa_flop_count

import te_attn
from te_attn.integrations import sdpa
from te_attn.integrations.flash_attn import flash_attn_with_kvcache


def counted(function, *arguments, **keywords):
    with FlopCounterMode(display=False) as counter:
        function(*arguments, **keywords)
    return counter.get_total_flops()


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_flops_are_counted_as_torch_counts_its_own(device):
    shapes = (2, 4, 10, 16), (2, 4, 13, 16), (2, 4, 13, 24)
    q, k, v = (torch.ones(shape, device=device, requires_grad=True) for shape in shapes)

    def attend():
        return sdpa.scaled_dot_product_attention(q, k[:, :2], v[:, :2], enable_gqa=True)

    assert counted(attend) == counted(torch.no_grad()(attend)) == sdpa_flop_count(*shapes)
    assert counted(attend().sum().backward) == sdpa_backward_flop_count((2, 4, 10, 24), *shapes)


@pytest.mark.parametrize(("device", "scores"), [("cpu", 3 * 3 + 7 * 7), ("meta", 10 * 7)])
def test_packed_sequences_count_their_own_lengths_or_else_a_bound(device, scores):
    qkv, bounds = torch.ones(10, 3, 4, 16, device=device), torch.tensor([0, 3, 10], device=device)
    lengths = {"cu_seqlens_q": bounds, "cu_seqlens_kv": bounds, "max_seqlen_kv": 7}
    keywords = {"qkv_format": "thd", "attn_mask_type": "padding"}
    assert counted(te_attn.attention, qkv_layer=qkv, **lengths, **keywords) == 4 * 4 * 16 * scores


def test_a_paged_cache_counts_the_pages_in_its_table():
    q, pages = torch.ones(2, 1, 4, 16), torch.ones(9, 8, 4, 16)
    table = torch.arange(6, dtype=torch.int32).view(2, 3)
    flops = counted(flash_attn_with_kvcache, q, pages, pages, cache_seqlens=24, block_table=table)
    assert flops == 4 * 4 * 16 * 2 * 24


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.core = te_attn.DotProductAttention(
            4, 8, attention_dropout=0.5, softmax_type="learnable", return_max_logit=True
        )

    def forward(self, x, hidden):
        pair = None, hidden
        first, max_logit = self.core(x, x, x, pair, attn_mask_type="padding")
        scale = 1 / x.size(-1)
        second, lse = te_attn.attention(x, x, x, softmax_scale=scale, return_lse=True)
        third = sdpa.scaled_dot_product_attention(x, x, x, is_causal=True, scale=scale)
        return first, max_logit, second, lse, third


@pytest.mark.parametrize("training", [True, False])
def test_each_call_is_traced_as_one_node(training):
    model = Model()
    traced = pickle.loads(pickle.dumps(fx.symbolic_trace(model)))
    targets = {node.target for node in traced.graph.nodes}
    assert {"core", te_attn.attention, sdpa.scaled_dot_product_attention} <= targets

    x, hidden = torch.randn(6, 2, 4, 8), torch.rand(2, 6) < 0.3
    results = []
    for each in (model, traced):
        torch.manual_seed(0)
        results.append(each.train(training)(x, hidden))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert traced.core.last_selection.backend == "flash"


def test_a_graph_traced_under_a_patch_follows_it():
    with sdpa.patch():
        traced = fx.symbolic_trace(lambda x: functional.scaled_dot_product_attention(x, x, x))
    for context, is_ours in ((sdpa.patch, True), (nullcontext, False)):
        with context(), FlopCounterMode(display=False) as counter:
            traced(torch.ones(1, 2, 4, 8))
        assert (
            torch.ops.te_attn.inference in counter.get_flop_counts().get("Global", {})
        ) == is_ours
