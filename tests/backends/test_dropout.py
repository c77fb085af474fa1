"""Dropout's pattern. The cross-backend suite checks the results that it leads to."""

import itertools
import math
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import te_attn
from harness import Call, Case, make_data, run, targets
from harness.dropout import distinct_rows, recover_keep, shared_pattern

CASE = Case(192, 192, batch=3, dropout=0.3)


def pattern(case, target):
    with target.active():
        if target is targets.FUSED:
            keep = recover_keep(case, make_data(case, target.device), "fused")
            return distinct_rows(keep, "fused")
        return shared_pattern(case, target.device, target.backend)


def assert_rate(events, probability):
    deviation = math.sqrt(probability * (1 - probability) / events.numel())
    assert abs(events.double().mean().item() - probability) < 5 * deviation


def assert_independent(first, second):
    assert_rate(first == second, CASE.dropout**2 + (1 - CASE.dropout) ** 2)


@pytest.mark.parametrize("dropout", [0.003, 0.1, 0.5, 0.9])
@targets.on(targets.BACKENDS)
def test_rate(target, dropout):
    assert_rate(pattern(CASE.but(dropout=dropout), target), 1 - dropout)


@targets.on(targets.BACKENDS)
def test_heads_sequences_and_seeds_are_independent(target):
    keep = pattern(CASE, target)
    for first, second in itertools.combinations(keep.flatten(0, 1).cpu(), 2):
        assert_independent(first, second)
    assert_independent(keep, pattern(CASE.but(seed=1), target))


@targets.on(targets.BACKENDS)
def test_neighbours_are_independent(target):
    keep = pattern(CASE, target).cpu()
    for axis, step in itertools.product((2, 3), (1, 2, 4, 8, 16, 32)):
        whole_pairs = keep.narrow(axis, 0, keep.shape[axis] // (2 * step) * 2 * step)
        if whole_pairs.numel():
            assert_independent(*whole_pairs.unflatten(axis, (-1, 2, step)).unbind(axis + 1))
    square = keep[..., : keep.shape[2]]
    above = torch.ones(square.shape[2:], dtype=torch.bool).triu(1)
    assert_independent(square[..., above], square.mT[..., above])


@pytest.mark.xfail(raises=AssertionError, reason="cuDNN 9.19 repeats rows; see docs/cudnn.md")
@targets.on([targets.FUSED])
def test_cudnn_draws_for_every_query(target):
    with target.active():
        keep = recover_keep(CASE, make_data(CASE, target.device), "fused")
    assert_independent(keep[:, :, ::4], keep[:, :, 2::4])


@targets.on(targets.BACKENDS)
def test_successive_calls_are_independent(target):
    case = CASE.but(seq_kv=64, train=False)
    with target.active():
        data = make_data(case, target.device)
        data.q.zero_()
        data.v.copy_(torch.eye(64)[:, None])
        call = Call(case, data)
        torch.manual_seed(0)
        outs = [te_attn.attention(*call.arguments, **call.keywords) for _ in range(2)]
    assert_independent(*(distinct_rows(out != 0, target.backend, axis=1) for out in outs))


@targets.on([targets.FLASH_CPU, *targets.FLASH_FAMILIES])
def test_flash_drops_what_unfused_drops(target):
    assert torch.equal(pattern(CASE, target), shared_pattern(CASE, target.device))


@pytest.mark.parametrize("reentrant", [False, True])
@targets.on(targets.EVERY_CHOICE)
def test_checkpointing_replays_the_pattern(target, reentrant):
    case = Case(64, 64, dropout=0.2)
    expected = run(case, target)
    with target.active():
        call = Call(case, make_data(case, target.device))
        torch.manual_seed(case.seed)
        attention = partial(te_attn.attention, **call.keywords)
        out = checkpoint(attention, *call.arguments, use_reentrant=reentrant)
        torch.rand(5, device=target.device)  # the generator moves on before the recomputation
        out.backward(call.upstream["out"])
    assert torch.equal(out, expected["out"].flatten(-2))
    for name, leaf in zip(("dq", "dk", "dv"), call.leaves, strict=True):
        torch.testing.assert_close(leaf.grad, expected[name])


@targets.on(targets.EVERY_CHOICE)
def test_compiled_backward_uses_the_pattern_of_its_forward(target):
    """With v the identity the output is the weights, and dv must be made from the same ones."""
    case = Case(64, 64, dropout=0.2)
    with target.active():
        data = make_data(case, target.device)
        data.v.copy_(torch.eye(64)[:, None])
        torch.compiler.reset()
        compiled = torch.compile(te_attn.attention, fullgraph=True, backend="aot_eager")
        results = Call(case, data)(compiled)
    assert_rate(results["out"] == 0, case.dropout)
    expected = torch.einsum("bqhk,bqhd->bkhd", results["out"].float(), data.dout.float())
    torch.testing.assert_close(results["dv"].float(), expected, atol=0.02, rtol=0.02)
