"""The exchanges between four ranks: over gloo on the CPU, and over NCCL on one shared GPU."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import te_attn
from harness import targets
from harness.ranks import Ranks
from harness.sharded import MODES, check_sharded, essentials, group_for

both_transports = targets.on([targets.AUTO_CPU, targets.AUTO_GPU])


@pytest.fixture(scope="module")
def ranks():
    by_device = {"cpu": Ranks(4), "cuda": Ranks(4, nccl=True)}
    yield by_device
    for each in by_device.values():
        each.close()


@both_transports
def test_every_mode_is_right(ranks, target):
    for mode in MODES:
        check_sharded(ranks[target.device], essentials(4), target, mode)


def on_rank_disagree(device, mode):
    def attend(dtype=torch.bfloat16, heads=4, split=8, requires_grad=False, **keywords):
        q = torch.ones(8, heads, 64, dtype=dtype, device=device, requires_grad=requires_grad)
        lengths = torch.tensor([0, split, 32], dtype=torch.int32, device=device)
        module = te_attn.DotProductAttention(
            heads, 64, qkv_format="thd", cp_group=group_for(mode), cp_comm_type=mode
        )
        keywords |= {"cu_seqlens_q": lengths, "cu_seqlens_kv": lengths}
        return module(q, q, q, attn_mask_type="padding_causal", **keywords)

    messages = []
    with mock.patch.dict(os.environ, TE_ATTN_CHECK="1"):
        for match, changes in (
            ("query_layer is torch.float16 .* rank 3 and torch.bfloat16", {"dtype": torch.float16}),
            (r"query_layer .* \[1, 8, 8, 64\] .* rank 3", {"heads": 8}),
            (r"cu_seqlens_q is \[0, 16, 32\] .* \[0, 8, 32\] on rank 0", {"split": 16}),
            (r"cu_seqlens_q is \[0, 9, 32\]", {"split": 9}),  # which one rank alone would refuse
            (r"window is \(3, 0\)", {"window_size": (3, 0)}),
            ("requires_grad", {"requires_grad": True}),
        ):
            with pytest.raises(ValueError, match=match) as caught:
                attend(**changes if dist.get_rank() == 3 else {})
            messages.append(str(caught.value))
        out = attend()  # the group is still in step
    torch.testing.assert_close(out, torch.ones_like(out))
    return messages


@both_transports
def test_the_check_finds_a_rank_that_differs(ranks, target):
    for mode in MODES:
        first, *others = ranks[target.device].run(on_rank_disagree, target.device, mode)
        assert all(messages == first for messages in others)


def on_rank_measure_active_bytes(layers):
    """Each layer frees all that it took, and the host runs ahead of the GPU."""
    module = te_attn.DotProductAttention(
        8, 128, qkv_format="bshd", cp_group=dist.group.WORLD, backend="flash"
    )
    stacked = torch.randn(3, 1, 256, 8, 128, dtype=torch.bfloat16, device="cuda")
    qkv = [tensor.requires_grad_() for tensor in stacked]
    torch.cuda.synchronize()
    torch.cuda.empty_cache()  # which also completes the frees that waited for a stream
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["active_bytes.all.current"]
    for _ in range(layers):
        torch.autograd.grad(module(*qkv).sum(), qkv)
    torch.cuda.synchronize()
    return torch.cuda.memory_stats()["active_bytes.all.peak"] - before


@pytest.mark.gpu
def test_the_rings_memory_does_not_grow_with_the_layers(ranks):
    """`max_memory_allocated` leaves out what is freed but still held for NCCL's stream."""
    _, few, many = (max(ranks["cuda"].run(on_rank_measure_active_bytes, n)) for n in (1, 4, 12))
    print(f"active memory: {few / 2**20:.2f} MiB at 4 layers, {many / 2**20:.2f} MiB at 12")
    assert few > 0 and many == pytest.approx(few, rel=0.01)
