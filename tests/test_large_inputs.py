"""Sizes that overflow an index, a launch grid or the memory."""

import pytest
import torch

import te_attn
from harness import Case, check, make_data, targets
from harness.error_rule import violations

ON_GPU = [target for target in targets.EVERY_CHOICE if target.is_gpu]
GIB = 2**30


def random_leaves(*shapes):
    torch.manual_seed(0)
    return [
        torch.randn(shape, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        for shape in shapes
    ]


def start_measuring():
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    return lambda: torch.cuda.max_memory_allocated() - before


def assert_last_rows_right(q, k, v, out, rows=64):
    """For causal bshd attention too long for the reference: the last queries of the last head."""
    case = Case(rows, k.shape[1], 1, 1, 1, q.shape[-1], v.shape[-1], train=False)
    case = case.but(mask_type="causal_bottom_right")
    data = make_data(case, "cuda")
    q, k, v, out = (tensor.detach() for tensor in (q, k, v, out))
    data.q, data.k, data.v = q[:, -rows:, -1:], k[:, :, -1:], v[:, :, -1:]
    assert not violations(case, data, {"out": out[:, -rows:, None, -v.shape[-1] :]})


@targets.on([target for target in ON_GPU if target.backend])
def test_offsets_beyond_32_bits(target, much_gpu_memory):
    with target.active():
        leaves = random_leaves((16, 512, 1, 128), *[(33000, 512, 1, 128)] * 2)
        out = te_attn.attention(*leaves, attn_mask_type="no_mask")
        dout = torch.randn_like(out)
        gradients = torch.autograd.grad(out, leaves, dout)

    def last_entry(tensor):
        return tensor.detach()[:, -1].reshape(1, -1, 1, 128)

    case = Case(16, 33000, 1, 1, 1, 128, 128)
    data = make_data(case, "cuda")
    data.q, data.k, data.v, data.dout = map(last_entry, (*leaves, dout))
    results = dict(zip(("out", "dq", "dk", "dv"), map(last_entry, (out, *gradients)), strict=True))
    assert not violations(case, data, results)
    for name, expected in zip(("dk", "dv"), run_alone(data, target), strict=True):
        # These gradients are so small that the error rule's floor would let zeros pass.
        assert (results[name] - expected).float().norm() < 0.02 * expected.float().norm()


def run_alone(data, target):
    k, v = data.k.clone().requires_grad_(), data.v.clone().requires_grad_()
    with target.active():
        out = te_attn.attention(data.q, k, v, qkv_format="bshd", attn_mask_type="no_mask")
    return torch.autograd.grad(out, (k, v), data.dout.flatten(-2))


@pytest.mark.parametrize("batch", [65535, 65536, 70000])
@targets.on(ON_GPU)
def test_batch_beyond_a_launch_grid(target, batch, much_gpu_memory):
    check(Case(4, 4, batch, heads=1, kv_heads=1), target)


@targets.on([targets.UNFUSED_CPU, targets.FLASH_CPU])
def test_large_batch(target):
    check(Case(4, 4, 70000, 1, 1, 8, 8), target)


@pytest.mark.parametrize("deterministic", [False, True])
@targets.on(targets.FLASH_FAMILIES)
def test_memory_is_linear_in_length(target, deterministic, much_gpu_memory):
    with target.active(deterministic):
        peak = start_measuring()
        q, k, v = random_leaves((1, 131072, 4, 128), *[(1, 131072, 1, 128)] * 2)
        out = te_attn.attention(q, k, v, qkv_format="bshd")
        gradients = torch.autograd.grad(out, (q, k, v), torch.randn_like(out))
    assert peak() <= 2 * sum(tensor.nbytes for tensor in (q, k, v, out, *gradients))
    assert all(gradient.isfinite().all() for gradient in gradients)
    assert_last_rows_right(q, k, v, out)


@pytest.mark.filterwarnings("ignore:.*unfused")
@targets.on([targets.AUTO_GPU])
def test_fallback_never_holds_all_the_scores(target, much_gpu_memory):
    """They would take 64 GiB."""
    with target.active(), torch.no_grad():
        q, k, v = random_leaves(*[(1, 131072, 1, 512)] * 3)
        peak = start_measuring()
        out = te_attn.attention(q, k, v, qkv_format="bshd")
    assert peak() < 4 * GIB
    assert_last_rows_right(q, k, v, out)
