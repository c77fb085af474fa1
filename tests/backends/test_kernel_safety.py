"""Leaks between sequences, races, and scheduling: the faults that tiled kernels are prone to."""

import gc
from dataclasses import replace
from itertools import product
from random import Random

import pytest
import torch

import te_attn
from harness import Call, Case, check, make_data, packed, run, targets, watchdog
from harness.draw import HEAD_SIZES
from harness.error_rule import violations
from harness.switches import precise
from harness.verdict import report

TUNED = {name: HEAD_SIZES[name][0] for name in ("d64", "d128", "d192", "d256")}
tuned_sizes = pytest.mark.parametrize("sizes", TUNED)
both_backwards = pytest.mark.parametrize("backward", ["one_pass", "two_pass"])
PAGED = Case(
    70,
    1031,
    1,
    4,
    1,
    128,
    128,
    page_size=16,
    train=False,
    lengths_q=(70,),
    lengths_kv=(1031,),
    mask_type="padding_causal_bottom_right",
)
FEATURES = {"softcap": 20.0, "softmax_type": "learnable", "dropout": 0.1, "max_logit": True}


def sized(case, sizes):
    head_qk, head_v = TUNED[sizes]
    return case.but(head_qk=head_qk, head_v=head_v)


def ragged(count, longest, **settings):
    random = Random(count)
    return packed([random.randint(0, longest) for _ in range(count)], **settings)


@tuned_sizes
@targets.on(targets.OWN_BACKENDS)
def test_nan_in_a_neighbouring_sequence_does_not_leak(target, sizes):
    target.require()
    thd = sized(packed([70, 37, 131, 5, 200], heads=2, kv_heads=1, lse=True), sizes)
    dense = sized(Case(70, 70, batch=5, heads=2, kv_heads=1), sizes)
    for case in (
        thd.but(backward="one_pass"),
        thd.but(mask_type="padding", backward="two_pass"),
        thd.but(softcap=5.0),
        dense,
        dense.but(format="sbhd"),
    ):
        data = make_data(case, target.device)
        clean = run(case, target, data)
        for tensor in (data.q, data.k, data.v, data.dout):
            tensor[1::2] = torch.nan
        for name, result in run(case, target, data).items():
            torch.testing.assert_close(
                result[::2], clean[name][::2], rtol=2**-7, atol=1e-4, msg=f"{name} of {case}"
            )


def assert_repeats_exactly(case, target, repeats):
    with target.active(case.deterministic, case.backward), watchdog.watching(case):
        call = Call(case, make_data(case, target.device))
        first = call.raw()
        changes = dict.fromkeys(first, 0)
        for _ in range(repeats - 1):
            again = call.raw()
            for name in changes:
                changes[name] += (again[name] != first[name]).any()
        changes = {name: int(count) for name, count in changes.items() if count}
    assert not changes, f"{case}: of {repeats} runs, so many differed: {changes}"


@tuned_sizes
@targets.on([*targets.FLASH_FAMILIES, targets.SM80_SMALL[0]])
def test_200_repeats_give_identical_bits(target, sizes):
    case = Case(777, 777, 3, 8, 2, mask_type="causal", lse=True, deterministic=True)
    assert_repeats_exactly(sized(case, sizes), target, 200)
    forward = ragged(24, 300, heads=8, kv_heads=2, train=False)
    assert_repeats_exactly(sized(forward, sizes), target, 200)
    decoding = Case(1, 5000, 3, 8, 2, train=False)
    assert_repeats_exactly(sized(decoding, sizes), target, 200)


@pytest.mark.parametrize("axes", ["1hqk", "b1qk", "111k", "1hq1"])
@targets.on(targets.OWN_BACKENDS)
def test_deterministic_with_every_feature(target, axes):
    case = Case(300, 300, 3, 4, 2, bias_type="post_scale_bias", bias_axes=axes, **FEATURES)
    case = case.but(mask_type="arbitrary", bias_fp32=True, deterministic=True)
    assert_repeats_exactly(case, target, 30 if target.is_gpu else 3)


@targets.on(targets.EVERY_CHOICE)
def test_deterministic_with_grouped_heads(target):
    length, repeats = (2048, 20) if target.is_gpu else (384, 3)
    case = Case(length, length, heads=8, kv_heads=2, mask_type="causal", deterministic=True)
    assert_repeats_exactly(case, target, repeats)


@both_backwards
@tuned_sizes
@targets.on(targets.FLASH_FAMILIES)
def test_many_more_tiles_than_multiprocessors(target, sizes, backward):
    """A persistent block carries its barriers and buffers from tile to tile, empty ones too."""
    dense = Case(520, 520, 6, 16, 4, mask_type="causal")
    cases = [
        dense,
        dense.but(seq_kv=130, mask_type="causal_bottom_right"),
        dense.but(seq_q=130, window=(40, 0)),
        dense.but(mask_type="arbitrary", mask_pattern="blocks", mask_axes="b1qk", **FEATURES),
        ragged(48, 270, heads=8, kv_heads=2, gap=4, tail=9),
        ragged(1100, 9, heads=2, kv_heads=2, max_seqlen=False),
    ]
    check([sized(case, sizes).but(backward=backward) for case in cases], target)
    torch.cuda.empty_cache()


@targets.on(targets.FLASH_FAMILIES)
def test_split_keys_at_odd_head_sizes(target):
    sizes = [(64, 3), (1, 1), (59, 59), (250, 255)]
    check([Case(2, 1500, 2, 3, 1, head_qk, head_v) for head_qk, head_v in sizes], target)


@tuned_sizes
@targets.on([*targets.FLASH_FAMILIES, *targets.SM80_SMALL])
def test_few_queries_over_many_keys(target, sizes):
    dense = sized(Case(1, 5000, 3, 8, 2, lse=True, train=False), sizes)
    lengths = {"lengths_q": (5, 0, 2), "lengths_kv": (4999, 300, 7)}
    ragged = dense.but(seq_q=5, mask_type="padding_causal_bottom_right", **lengths)
    check([dense, ragged, ragged.but(softmax_type="learnable", dtype="fp16")], target)


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("step", [-200.0, -12.0, 6.0, 12.0, 200.0])
@targets.on([targets.FLASH_CPU, *targets.FLASH_FAMILIES])
def test_scores_that_jump_between_tiles(target, step, dtype):
    """The forward bets that a row's maximum stays where it is, and must notice when it loses."""
    target.require()
    for sizes in TUNED:
        case = sized(
            Case(200, 700, 1, 2, 2, dtype=dtype, scale=0.125, lse=True, train=False), sizes
        )
        data = make_data(case, target.device)
        data.q[..., 0] = 8 * (torch.arange(200, device=target.device) % 7 == 0)[:, None]
        data.k[..., 0] = step * (torch.arange(700, device=target.device) // 128)[:, None]
        check(case, target, data)


@pytest.mark.parametrize("head", [48, 64, 128])
@pytest.mark.parametrize("mask", [{}, {"mask_type": "causal", "window": (900, 0)}], ids=str)
@pytest.mark.parametrize("switch", [lambda target: target, precise], ids=["default", "precise"])
@targets.on([targets.SM90])
def test_betting_and_screening_give_the_same_bits(target, switch, mask, head):
    """The last head loses a few bets alone, and is screened once peaked heads have gone before."""
    target = switch(target)
    target.require()
    one = Case(1500, 1500, 1, 1, 1, head, head, train=False, **mask)
    data = make_data(one, target.device)
    data.q.mul_(3)
    copies = replace(data, **{name: getattr(data, name).repeat(1, 1, 99, 1) for name in "qkv"})
    many = one.but(heads=99, kv_heads=99)
    among_equals = run(many, target, copies)["out"]
    copies.q[:, :, :-1] *= 8
    among_peaked = run(many, target, copies)["out"]
    assert torch.equal(among_equals, among_peaked[:, :, -1:].expand_as(among_equals))
    assert not violations(one, data, {"out": among_peaked[:, :, -1:]})


@pytest.mark.parametrize("head", [32, 64, 128])
@pytest.mark.parametrize("level", [-300.0, -30.0, 0.0, 30.0, 3000.0])
@targets.on([targets.SM90])
def test_a_block_that_turns_to_screening_keeps_the_bits(target, level, head):
    """Screening treats negative scores apart, and large ones cannot be bet on."""
    target.require()
    one = Case(1536, 1536, 1, 1, 1, head, head, scale=0.125, train=False)
    data = make_data(one, target.device)
    data.q.mul_(6)
    data.q[..., 0], data.k[..., 0] = 8, level
    copies = {name: getattr(data, name).repeat(1, 1, 99, 1) for name in "qkv"}
    out = run(one.but(heads=99, kv_heads=99), target, replace(data, **copies))["out"]
    assert torch.equal(out, out[:, :, :1].expand_as(out))
    assert not violations(one, data, {"out": out[:, :, :1]})


@pytest.mark.parametrize("head", [24, 64, 88, 128])
@pytest.mark.parametrize("switch", [lambda target: target, precise], ids=["default", "precise"])
@targets.on([targets.SM90])
def test_dq_is_rounded_while_later_heads_run(target, switch, head, much_gpu_memory):
    dense = Case(390, 390, 12, 16, 16, head, head, backward="one_pass")
    lengths = [700, 0, 17, 333, 1, 512, 64, 600]
    thd = packed(lengths, lengths[::-1], "padding", heads=32, kv_heads=8, backward="one_pass")
    cases = [dense, dense.but(kv_heads=2, mask_type="causal"), thd.but(head_qk=head, head_v=head)]
    check(cases, switch(target))


@targets.on(targets.FLASH_FAMILIES)
def test_heads_that_do_not_fill_their_sections(target, much_gpu_memory):
    sizes = {"heads": 61, "kv_heads": 61, "head_qk": 128, "head_v": 128}
    check([Case(1100, 1100, 1, mask_type="causal", **sizes), packed([1100], **sizes)], target)
    torch.cuda.empty_cache()


@tuned_sizes
@targets.on(targets.FLASH_FAMILIES)
def test_long_sequences(target, sizes):
    case = sized(Case(4200, 4200, 1, 2, 1, mask_type="causal", lse=True), sizes)
    check([case, case.but(seq_q=3, mask_type="no_mask"), case.but(window=(1000, 0))], target)
    torch.cuda.empty_cache()


@targets.on(targets.FLASH_FAMILIES)
def test_empty_sequences_take_next_to_no_scratch(target, much_gpu_memory):
    """Servers pad cu_seqlens to a fixed size, so that one CUDA graph serves every batch."""
    target.require()
    q = torch.randn(8 * 2048, 32, 128, dtype=torch.bfloat16, device="cuda", requires_grad=True)

    def peak_bytes(entries):
        starts = (2048 * torch.arange(entries, device="cuda")).clamp(max=len(q)).int()
        lengths = {"cu_seqlens_q": starts, "cu_seqlens_kv": starts}
        gc.collect()  # an earlier test's tensors must not be freed meanwhile
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        with target.active(deterministic=True):
            out = te_attn.attention(
                q, q, q, qkv_format="thd", attn_mask_type="padding_causal", **lengths
            )
            torch.autograd.grad(out, q, out.detach())
        return torch.cuda.max_memory_allocated() - before

    assert peak_bytes(32768) < 1.1 * peak_bytes(9)


@both_backwards
@targets.on(targets.FLASH_FAMILIES)
def test_parts_of_a_key_gradient_are_summed_before_rounding(target, backward):
    """Two query heads' large contributions to dv cancel, and leave a third's small one."""
    target.require()
    case = Case(256, 1, 1, 4, 1, backward=backward)
    data = make_data(case, target.device)
    data.dout.zero_()
    data.dout[0, 0, 0], data.dout[0, 1, 0], data.dout[0, 0, 3] = 1024, 1, -1024
    assert (run(case, target, data)["dv"] == 1).all()


@pytest.mark.parametrize("head", [32, 48, 64, 80, 96, 160, 192])
@targets.on([targets.SM90])
def test_tiles_of_each_height(target, head, much_gpu_memory):
    """Enough heads that the tile which fits a length best is chosen."""
    case = Case(0, 0, 5, 32, 32, head, head)
    cases = [case.but(seq_q=length, seq_kv=length) for length in (120, 250, 380)]
    cases += [case.but(seq_q=1000, seq_kv=1000, batch=1, mask_type="causal", backward="two_pass")]
    cases += [ragged(12, 500, heads=16, kv_heads=4).but(head_qk=head, head_v=head)]
    if head == 64:
        lengths = {"lengths_q": (250, 1, 99, 200, 180), "lengths_kv": (250, 1, 99, 200, 180)}
        cases += [cases[1].but(mask_type="padding", padding="holes", **lengths)]
        cases += [cases[2].but(mask_type="arbitrary", mask_pattern="blocks", mask_axes="b1qk")]
    check(cases, target)


@both_backwards
@targets.on(targets.FLASH_FAMILIES)
def test_many_queries_over_few_keys(target, backward):
    """Several blocks share the queries of each tile of keys."""
    case = Case(2100, 77, 2, 4, 2, backward=backward)
    ragged = packed([2100, 3, 900], [77, 130, 0], "padding", heads=2, kv_heads=2, backward=backward)
    cases = [sized(each, sizes) for each in (case, ragged) for sizes in TUNED]
    check([*cases, case.but(mask_type="arbitrary", **FEATURES)], target)


@targets.on([targets.FLASH_CPU, *targets.FLASH_FAMILIES])
def test_memcheck(target):
    """Few launches, for compute-sanitizer with PYTORCH_NO_CUDA_MEMORY_CACHING=1."""
    lengths = {"lengths_q": (131, 1), "lengths_kv": (77, 203)}
    padded = Case(131, 203, heads=2, kv_heads=1, mask_type="padding", **lengths)
    thd = packed([1, 129, 0, 67], [65, 3, 5, 191], heads=2, kv_heads=1)
    cases = [sized(thd, sizes).but(backward="one_pass") for sizes in TUNED]
    cases += [sized(padded, sizes).but(backward="two_pass") for sizes in TUNED]
    cases += [
        thd.but(head_qk=40, head_v=40, bias_type="alibi", **FEATURES),
        padded.but(padding="holes", bias_type="post_scale_bias", bias_axes="1hqk"),
        padded.but(bias_type="post_scale_bias", bias_axes="b11k", head_qk=128, head_v=128),
        padded.but(bias_type="post_scale_bias", bias_axes="11qk", bias_fp32=True),
        Case(131, 203, 1, 2, 1, 59, 59, mask_type="arbitrary"),
        padded.but(seq_q=2, seq_kv=1031, lengths_q=(2, 1), lengths_kv=(1031, 5), train=False),
        PAGED,
        Case(49, 49, 3, 2, 2, 32, 32, bias_type="post_scale_bias", bias_axes="1hqk"),
        Case(23, 23, 3, 2, 2, 128, 128, bias_type="post_scale_bias", bias_axes="1hqk"),
        Case(13, 7, 3, 4, 2, 72, 72, mask_type="causal", memory="misaligned"),
        *(thd.but(head_qk=head, head_v=head) for head in (24, 40, 72, 88, 152, 184)),
    ]
    assert_finite(cases, target)


@targets.on(targets.FLASH_FAMILIES)
def test_memcheck_of_wide_heads_float32_and_decoding(target):
    thd = packed([1, 129, 0, 67], [65, 3, 5, 191], heads=2, kv_heads=1)
    step = PAGED.but(seq_q=1, lengths_q=(1,))
    cases = [
        thd.but(head_qk=312, head_v=312),
        thd.but(head_qk=568, head_v=504),
        thd.but(head_qk=59, head_v=59, dtype="fp32"),
        Case(49, 49, 3, 2, 2, 32, 32, "fp32", bias_type="post_scale_bias", bias_axes="1hqk"),
        step,
        step.but(page_size=0),
        step.but(dtype="fp32"),
        step.but(heads=70, head_qk=576, head_v=512, values_in_keys=True),
    ]
    assert_finite(cases, target)


def short_tile_cases():
    """Between them, these run each forward tile that is meant for short or packed rows."""
    lengths = {32: (72, 109), 48: (109,), 64: (94, 171), 96: (67, 257), 128: (69, 137, 275)}
    forward = Case(0, 0, 12, 16, 16, lse=True, train=False)
    cases = [
        forward.but(seq_q=length, seq_kv=length, head_qk=head, head_v=head, mask_type=mask_type)
        for head, mask_type in product(lengths, ("no_mask", "causal"))
        for length in lengths[head]
    ]
    packing = forward.but(seq_q=11, seq_kv=900, heads=64, kv_heads=4, batch=33)
    packings = [packing, *(packing.but(seq_kv=keys, batch=2) for keys in (11, 27, 60))]
    return cases + [each.but(head_qk=d, head_v=d) for each in packings for d in (32, 64, 128)]


@targets.on([targets.SM90])
def test_tiles_for_short_rows(target):
    check(short_tile_cases(), target)


def tall_dropout_cases():
    """Whole waves of works for the tiles with four groups."""
    full = Case(500, 500, 11, 12, 12, 64, 64, dropout=0.1, lse=True)
    causal = full.but(seq_q=1000, seq_kv=1000, mask_type="causal", train=False)
    return [
        case.but(**bias)
        for case in (full, causal)
        for bias in ({}, {"bias_type": "post_scale_bias", "bias_axes": "1hqk"})
    ]


@targets.on([targets.SM90])
def test_tall_tiles_with_dropout(target, much_gpu_memory):
    check(tall_dropout_cases(), target)


@targets.on([targets.SM90])
def test_memcheck_of_a_full_gpu(target):
    rounds_dq = Case(300, 300, 9, 16, 8, backward="one_pass")
    screens = Case(1536, 1536, 1, 40, 40, values="peaked", train=False)
    assert_finite([*short_tile_cases(), *tall_dropout_cases(), rounds_dq, screens], target)


def assert_finite(cases, target):
    failures = []
    for case in cases:
        results = run(case, target)
        if not all(result.isfinite().all() for result in results.values()):
            failures.append(f"{case}: {violations(case, make_data(case, target.device), results)}")
    report(failures)
