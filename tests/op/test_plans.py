"""A plan is made once and runs on any tensors like those that it was made for."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

import te_attn
from harness import Case, check, packed, targets
from te_attn._core.operands import Operands, Results
from te_attn._torch.op import cache
from te_attn._torch.op.plan import Plan

every_flash = targets.on([targets.FLASH_CPU, *targets.FLASH_FAMILIES])
LENGTHS = {"lengths_q": (24, 9), "lengths_kv": (24, 9)}
UNPADDED = [
    Case(40, 50, format="sbhd", mask_type="causal_bottom_right", bias_type="alibi", lse=True),
    Case(40, 40, packing="3hd", declared=True, max_logit=True, bias_type="alibi", slope_axes="bh"),
    Case(40, 40, packing="h2d", declared=True, format="sbhd", bias_type="post_scale_bias"),
    Case(40, 40, packing="h3d", mask_type="arbitrary", bias_type="pre_scale_bias", bias_grad=False),
    Case(40, 43, dropout=0.3, bias_type="post_scale_bias", bias_axes="b11k", bias_grad=False),
    Case(1, 600, kv_heads=1, memory="transposed", softmax_type="learnable", train=False),
]
PADDED = [
    packed((20, 45), gap=16, tail=3, packing="2hd", declared=True),
    Case(24, 24, mask_type="padding", **LENGTHS),
    Case(24, 24, mask_type="padding_causal", padding="holes", **LENGTHS),
]


@pytest.fixture
def new_plans(monkeypatch):
    """Lists the plans that are made, but for the harness's own, on unfused."""
    plans, make = [], Plan.__init__

    def listed(plan, *arguments):
        make(plan, *arguments)
        plans.extend([plan] * (plan.selection.backend != "unfused"))

    monkeypatch.setattr(Plan, "__init__", listed)
    return plans


@every_flash
def test_second_call_runs_the_first_ones_plans_at_its_own_addresses(target, new_plans):
    held = []

    def attention(*arguments, **keywords):
        held.append((arguments, keywords, results := te_attn.attention(*arguments, **keywords)))
        return results

    for case in UNPADDED + PADDED:
        check(case, target, attention=attention)
        assert new_plans
        new_plans.clear()
        check(case.but(seed=1), target, attention=attention)
        assert not new_plans, case


@every_flash
def test_calls_that_need_more_than_a_launch_are_right_again(target):
    plain = Case(40, 40)
    cases = [
        *PADDED,
        *(plain.but(memory=memory) for memory in ("dense", "misaligned", "strided", "sliced")),
        plain.but(head_qk=20, head_v=20),
        plain.but(kv_heads=1, softmax_type="learnable"),
        plain.but(bias_type="post_scale_bias", bias_axes="b11k"),
    ]
    check([case.but(seed=seed) for case in cases for seed in (0, 1)], target)


@every_flash
def test_tensors_that_shared_an_address_may_part(target, new_plans):
    q, k, v = torch.randn(3, 16, 2, 4, 64, device=target.device).bfloat16()
    with target.active():
        expected = te_attn.attention(q, k, v)
        cache.entries.clear()
        te_attn.attention(k[:], k[:], k[:])
        assert torch.equal(te_attn.attention(q, k, v), expected) and len(new_plans) == 2


@every_flash
def test_one_plan_finds_room_for_whichever_tensors_are_misaligned(target, new_plans):
    values = torch.randn(3, 200, 2, 4, 64, device=target.device).bfloat16()

    def attend(offsets):
        qkv = [
            torch.cat([x.new_zeros(offset), x.flatten()])[offset:].view_as(x).requires_grad_()
            for x, offset in zip(values, offsets, strict=True)
        ]
        out = te_attn.attention(*qkv, deterministic=True)
        return out, *torch.autograd.grad(out.square().sum(), qkv)

    with target.active():
        expected = attend((0, 0, 0))
        for offsets in (0, 0, 1), (1, 1, 1), (0, 0, 0), (0, 3, 8):
            torch.testing.assert_close(attend(offsets), expected, rtol=0, atol=0)
    assert len(new_plans) == 2


@every_flash
def test_flash_allocates_no_statistics_that_nothing_reads(target, new_plans):
    q, k, v = torch.randn(3, 16, 2, 4, 64, device=target.device).bfloat16()
    with target.active():
        out = te_attn.attention(q, k, v)
        with_lse, lse = te_attn.attention(q, k, v, return_lse=True)
        plain, asked = (Results(*plan.run(Operands(q, k, v))) for plan in new_plans)
    assert plain.lse is None and torch.equal(asked.lse, lse)
    assert torch.equal(out, with_lse)


@every_flash
def test_saved_tensors_may_come_back_with_other_strides(target):
    qkv = torch.randn(3, 2, 16, 4, 64, device=target.device).bfloat16().requires_grad_()

    def gradient():
        return torch.autograd.grad(te_attn.attention(*qkv.transpose(1, 2)).square().sum(), qkv)[0]

    with target.active():
        expected = gradient()
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: x.detach(), lambda x: x.contiguous()
        ):
            assert torch.equal(gradient(), expected)


@pytest.mark.parametrize("first", ["flash", "unfused"])
def test_rerun_with_dropout_keeps_its_first_backend_though_a_plan_is_cached(monkeypatch, first):
    targets.FLASH_CPU.require()
    module = te_attn.DotProductAttention(4, 8, attention_dropout=0.3)
    qkv = torch.randn(3, 5, 2, 4, 8, requires_grad=True)
    for switch in "10":
        monkeypatch.setenv("NVTE_FLASH_ATTN", switch)
        module(*qkv)
    monkeypatch.setenv("NVTE_FLASH_ATTN", str(int(first == "flash")))
    with set_checkpoint_early_stop(False):
        out = checkpoint(module, *qkv, use_reentrant=False)
    monkeypatch.setenv("NVTE_FLASH_ATTN", str(int(first != "flash")))
    module._record.latest = None
    out.sum().backward()
    assert module.last_selection.backend == first


def test_known_call_still_follows_the_environment(monkeypatch):
    targets.FLASH_CPU.require()
    module, qkv = te_attn.DotProductAttention(4, 8), torch.randn(3, 5, 2, 4, 8)
    for switch, backend in ("1", "flash"), ("1", "flash"), ("0", "unfused"), ("1", "flash"):
        monkeypatch.setenv("NVTE_FLASH_ATTN", switch)
        module(*qkv)
        assert module.last_selection.backend == backend
    monkeypatch.setenv("TE_ATTN_CPU_ISA", "none")
    with pytest.raises(ValueError, match="TE_ATTN_CPU_ISA"):
        module(*qkv)


def test_torch_without_the_dlpack_interface_is_read_through_attributes():
    script = (
        "import sys, pytest, torch; torch.Tensor.__dlpack_c_exchange_api__ = None;"
        "sys.exit(pytest.main(sys.argv[1:]))"
    )
    files = [__file__, str(Path(__file__).with_name("test_cache_key.py"))]
    options = ["-q", "-p", "no:cacheprovider", "-m", "not gpu", "-k", "not dlpack"]
    run = subprocess.run(
        [sys.executable, "-c", script, *files, *options], capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout
