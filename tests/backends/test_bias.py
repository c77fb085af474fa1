"""Each way in which the GPU kernels read a bias tensor and sum its gradient."""

from random import Random

import pytest
import torch

from harness import Case, check, make_data, targets
from harness.draw import HEAD_SIZES, SCALE, SEED, draw_case

BIASED = Case(200, 264, 3, bias_type="post_scale_bias")


def draw_learnt_bias(random, sizes):
    """One with a matrix whose gradient is wanted, among any other features."""
    while True:
        case = draw_case(random, HEAD_SIZES[sizes], ["bf16", "fp16"], featured=True)
        is_matrix = case.has_bias_tensor and case.bias_axes.endswith("qk")
        if is_matrix and case.train and case.bias_grad:
            return case


@pytest.mark.parametrize("sizes", ["d64", "d128", "d192", "d256", "dmixed"])
@targets.on([targets.SM90])
def test_drawn_learnt_bias(target, sizes):
    random = Random(f"{SEED} {sizes}")
    check([draw_learnt_bias(random, sizes) for _ in range(round(25 * SCALE))], target)


@pytest.mark.parametrize("axes", ["11qk", "1hqk", "b1qk"])
@targets.on(targets.FLASH_FAMILIES)
def test_gradient_in_uneven_parts_and_whole(target, axes):
    small = Case(130, 136, 37, 7, 7, bias_type="post_scale_bias", bias_axes=axes)
    large = small.but(seq_q=1400, seq_kv=1400, batch=2)
    cases = [small, small.but(batch=3), large, large.but(seq_kv=1403, mask_type="causal")]
    cases += [small.but(bias_fp32=True), large.but(bias_fp32=True)]
    check(cases, target)


@pytest.mark.parametrize("axes", ["1hqk", "b11k"])
@targets.on([targets.SM90])
def test_long_rows_with_and_without_dropout(target, axes):
    """Enough tiles for the forward's tallest, and many contributors to each of the gradient's."""
    case = Case(570, 576, 20, 5, 5, bias_type="post_scale_bias", bias_axes=axes)
    check([case, case.but(dropout=0.1), case.but(seq_kv=571, dtype="fp16")], target)


@pytest.mark.parametrize("backward", ["one_pass", "two_pass"])
@pytest.mark.parametrize("head", [64, 128])
@targets.on([targets.SM90])
def test_a_float32_bias_over_many_works(target, head, backward):
    case = Case(570, 576, 12, 5, 5, head, head, bias_type="post_scale_bias", bias_axes="1hqk")
    case = case.but(bias_fp32=True, backward=backward)
    check([case, case.but(bias_type="pre_scale_bias", mask_type="causal")], target)


@pytest.mark.parametrize("scale", [1e-3, 0.125, 0.3])
@targets.on(targets.FLASH_FAMILIES)
def test_a_bias_before_the_scale_may_be_the_lowest_number(target, scale):
    for is_float32 in (False, True):
        case = BIASED.but(bias_type="pre_scale_bias", scale=scale, bias_fp32=is_float32)
        data = make_data(case, target.device)
        data.bias[:, :, :70] = data.bias[..., 100:] = torch.finfo(data.bias.dtype).min
        check(case, target, data)


@pytest.mark.parametrize("backward", ["one_pass", "two_pass"])
@pytest.mark.parametrize("head", [64, 72, 96, 128])
@targets.on([targets.SM90])
def test_alibi_in_small_and_large_tiles(target, head, backward):
    few = Case(300, 700, 1, 3, 3, head, head, bias_type="alibi", backward=backward)
    many = few.but(seq_q=640, seq_kv=640, batch=4, heads=12, kv_heads=6, mask_type="causal")
    check([few, many, many.but(seq_q=50, seq_kv=70, batch=40, mask_type="no_mask")], target)


@pytest.mark.parametrize("backward", ["one_pass", "two_pass"])
@pytest.mark.parametrize("sizes", ["d64", "d128", "d192", "d256"])
@targets.on([targets.SM90])
def test_one_row_for_all_queries(target, sizes, backward):
    head_qk, head_v = HEAD_SIZES[sizes][0]
    case = BIASED.but(head_qk=head_qk, head_v=head_v, backward=backward, bias_axes="b11k")
    cases = [case, case.but(bias_axes="1h1k", seq_kv=259, mask_type="causal")]
    check([*cases, *(case.but(bias_fp32=True) for case in cases)], target)


def with_nan_around(bias):
    wider = bias.new_full((*bias.shape[:3], bias.shape[3] + 16), torch.nan)
    wider[..., 3:-13] = bias
    return wider[..., 3:-13]


LAYOUTS = {
    "heads_last": lambda bias: bias.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2),
    "transposed": lambda bias: bias.mT.contiguous().mT,
    "misaligned": with_nan_around,
    "expanded_rows": lambda bias: bias[:, :, :1].expand(bias.shape),
    "expanded_misaligned": lambda bias: with_nan_around(bias[:1, :, :1]).expand(bias.shape),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("axes", "is_float32"), [("1hqk", False), ("1hqk", True), ("bhqk", False)])
@targets.on([targets.FLASH_CPU, *targets.FLASH_FAMILIES])
def test_bias_in_any_memory_layout(target, axes, is_float32, layout):
    target.require()
    case = BIASED.but(bias_axes=axes, bias_fp32=is_float32)
    data = make_data(case, target.device)
    data.bias = LAYOUTS[layout](data.bias)
    check(case, target, data)


@pytest.mark.parametrize("size", [32, 64, 128])
@targets.on(targets.FLASH_FAMILIES)
def test_a_learnt_bias_in_each_short_tile(target, size):
    base = Case(9, 9, 40, 4, 4, size, size, bias_type="post_scale_bias", bias_axes="1hqk")
    lengths = [(9, 9), (23, 23), (32, 16), (49, 49)]
    check([base.but(seq_q=queries, seq_kv=keys) for queries, keys in lengths], target)
