"""A score function sees the same positions however a call is divided among ranks."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import te_attn
from harness import targets
from harness.ranks import Ranks
from te_attn import context_parallel

FORMAT = {"qkv_format": "bshd"}


@pytest.fixture(scope="module")
def ranks():
    two = Ranks(2)
    yield two
    two.close()


def inputs(device="cpu"):
    torch.manual_seed(0)
    qkv = torch.randn(3, 2, 48, 4, 64, device=device)
    qkv = qkv.bfloat16() if device == "cuda" else qkv.double()
    return qkv.requires_grad_(), torch.randn(4, 7, device=device).to(qkv).requires_grad_()


def function_of(table):
    return lambda s, b, h, q, k: s * (1 + b / 2) + table[h, (q + 2 * k) % 7]


def assert_same(out, expected, leaves, is_partial):
    found, wanted = (torch.autograd.grad(x.float().sin().sum(), leaves) for x in (out, expected))
    for actual, exact in zip((out, *found), (expected, *wanted), strict=True):
        actual, exact = actual.detach().cpu().double(), exact.detach().cpu().double()
        if is_partial and actual.shape != out.shape:  # every rank has added the whole loss
            dist.all_reduce(actual)
            actual /= dist.get_world_size()
        assert (actual - exact).norm() < (0.02 if out.is_cuda else 1e-6) * exact.norm()


def on_rank_divide_sequences(device, comm_type, is_packed):
    (qkv, table), group = inputs(device), dist.group.WORLD
    whole, keywords, split = qkv, FORMAT, {"dim": 1}
    if is_packed:
        ends = torch.tensor([0, 32, 96], dtype=torch.int32, device=device)
        whole, split = qkv.flatten(1, 2), {"dim": 0, "cu_seqlens_padded": ends}
        keywords = {"qkv_format": "thd", "attn_mask_type": "padding_causal"}
        keywords.update(cu_seqlens_q=ends, cu_seqlens_kv=ends)
    module = te_attn.DotProductAttention(4, 64, cp_group=group, cp_comm_type=comm_type)
    shards = [context_parallel.shard(x, group, **split) for x in whole]
    out = context_parallel.gather(
        module(*shards, score_fn=function_of(table), **keywords), group, **split
    )
    expected = te_attn.attention(*whole, score_fn=function_of(table), **keywords)
    assert_same(out, expected, (qkv, table), is_partial=True)


@targets.on([targets.AUTO_CPU, targets.AUTO_GPU])
@pytest.mark.parametrize("comm_type", ["p2p", "all_gather", "a2a"])
def test_context_parallelism(ranks, target, comm_type):
    target.require()
    for is_packed in (False, True):
        ranks.run(on_rank_divide_sequences, target.device, comm_type, is_packed)


def on_rank_refuse_a_shifted_diagonal():
    (q, k, v), table = inputs()
    module = te_attn.DotProductAttention(4, 64, cp_group=dist.group.WORLD, **FORMAT)
    with pytest.raises(ValueError, match="expected cp_comm_type 'a2a'"):
        module(q[:, :8], k, v, attn_mask_type="causal_bottom_right", score_fn=function_of(table))


def test_a_ring_refuses_to_move_the_positions(ranks):
    ranks.run(on_rank_refuse_a_shifted_diagonal)


def on_rank_divide_heads():
    qkv, table = inputs()
    module = te_attn.DotProductAttention(8, 64, tp_group=dist.group.WORLD, **FORMAT)
    out, expected = (
        f(*qkv, score_fn=function_of(table), **FORMAT) for f in (module, te_attn.attention)
    )
    assert_same(out, expected, (qkv, table), is_partial=False)


def test_tensor_parallel_heads_count_from_the_ranks_first(ranks):
    ranks.run(on_rank_divide_heads)


def on_rank_use_dtensors(axis):
    (qkv, table), mesh = inputs(), init_device_mesh("cpu", (2,))
    placed = [distribute_tensor(x, mesh, [Shard(axis)]) for x in qkv.detach()]
    out = te_attn.attention(*placed, score_fn=function_of(table), **FORMAT).full_tensor()
    expected = te_attn.attention(*qkv, score_fn=function_of(table), **FORMAT)
    assert_same(out, expected, (table,), is_partial=False)


@pytest.mark.parametrize("axis", [0, 2])
def test_dtensors(ranks, axis):
    ranks.run(on_rank_use_dtensors, axis)
