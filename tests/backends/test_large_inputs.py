"""Sizes that overflow an index, a launch grid or the memory."""

import math

import pytest
import torch

import te_attn
from harness import Call, Case, check, make_data, targets
from harness.error_rule import violations
from harness.reference import reference

ON_GPU = [target for target in targets.EVERY_CHOICE if target.is_gpu]
GIB = 2**30


def random_leaves(*shapes, dtype=torch.bfloat16):
    torch.manual_seed(0)
    return [torch.randn(shape, device="cuda", dtype=dtype, requires_grad=True) for shape in shapes]


def start_measuring():
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    return lambda: torch.cuda.max_memory_allocated() - before


def assert_last_rows_right(q, k, v, out, dout, dq, rows=64):
    """For causal bshd attention too long for the reference: the last queries of the last head."""
    case = Case(rows, k.shape[1], 1, 1, 1, q.shape[-1], v.shape[-1])
    case = case.but(mask_type="causal_bottom_right")
    data = make_data(case, "cuda")
    out, dout = (tensor.unflatten(-1, (-1, v.shape[-1])) for tensor in (out, dout))
    data.q, out, data.dout, dq = (t.detach()[:, -rows:, -1:] for t in (q, out, dout, dq))
    data.k, data.v = (tensor.detach()[:, :, -1:] for tensor in (k, v))
    expected = reference(case, data)
    assert_near(out, expected["out"])
    assert_near(dq, expected["dq"])


def assert_near(result, expected):
    assert (result.double() - expected).norm() < 0.01 * expected.norm()


@targets.on(ON_GPU)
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


@pytest.mark.parametrize("batch", [65535, 65536, 70000])
@targets.on(ON_GPU)
def test_batch_beyond_a_launch_grid(target, batch, much_gpu_memory):
    check(Case(4, 4, batch, heads=1, kv_heads=1), target)


@targets.on([targets.UNFUSED_CPU, targets.FLASH_CPU])
def test_large_batch(target):
    check(Case(4, 4, 70000, 1, 1, 8, 8), target)


def causal_step(q, k, v):
    """The output, its gradient, and the gradients of q, k and v."""
    out = te_attn.attention(q, k, v, qkv_format="bshd")
    dout = torch.randn_like(out)
    return out, dout, *torch.autograd.grad(out, (q, k, v), dout)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(
    ("heads", "dtype"),
    [(heads, torch.bfloat16) for heads in ((4, 1, 128), (2, 2, 64), (2, 1, 256), (2, 1, 512))]
    + [((2, 1, 64), torch.float32)],
    ids=str,
)
@targets.on(targets.FLASH_FAMILIES)
def test_memory_is_linear_in_length(target, heads, dtype, deterministic, much_gpu_memory):
    query_heads, kv_heads, size = heads
    with target.active(deterministic):
        peak = start_measuring()
        qkv = random_leaves(
            (1, 131072, query_heads, size), *[(1, 131072, kv_heads, size)] * 2, dtype=dtype
        )
        out, dout, *gradients = causal_step(*qkv)
    assert peak() <= 2 * sum(tensor.nbytes for tensor in (*qkv, out, *gradients))
    assert all(gradient.isfinite().all() for gradient in gradients)
    assert_last_rows_right(*qkv, out, dout, gradients[0])


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("axes", ["11qk", "1hqk", "b1qk", "b11k", "alibi"])
@targets.on(targets.FLASH_FAMILIES)
def test_biases_and_masks_are_never_expanded(target, axes, deterministic):
    case = Case(2048, 2048, 16, 16, 16, 8, 8, mask_type="arbitrary", mask_axes="11qk", dropout=0.1)
    biased = {"bias_type": "post_scale_bias", "bias_axes": axes}
    case = case.but(bias_type="alibi") if axes == "alibi" else case.but(**biased)
    with target.active(deterministic):
        call = Call(case, make_data(case, "cuda"))
        peak = start_measuring()
        call.raw()
    assert peak() < math.prod(case.shape("bhqk")) // 2  # half a byte for each score


@pytest.mark.filterwarnings("ignore:.*unfused")
@targets.on([targets.AUTO_GPU])
def test_fallback_never_holds_all_the_scores(target, much_gpu_memory):
    """They would take 64 GiB."""
    with target.active():
        qkv = random_leaves(*[(1, 131072, 1, 640)] * 3)
        peak = start_measuring()
        out, dout, dq, _, _ = causal_step(*qkv)
    assert peak() < 6 * GIB
    assert_last_rows_right(*qkv, out, dout, dq)
