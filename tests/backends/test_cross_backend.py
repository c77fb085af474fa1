"""Every backend against the float64 reference, on whole problems drawn at random.

TE_ATTN_TEST_SCALE multiplies the number of problems, and TE_ATTN_TEST_SEED draws other ones.
"""

import zlib
from random import Random

import pytest
from hypothesis import HealthCheck, Phase, assume, given, seed, settings
from hypothesis import strategies as st

import te_attn
from harness import Case, check, failure, packed, targets
from harness.draw import (
    FLOAT32_HEAD_SIZES,
    HEAD_SIZES,
    KINDS,
    LATENT_HEAD_SIZES,
    SCALE,
    SEED,
    WIDE_HEAD_SIZES,
    draw_case,
    draw_long_keys,
    draw_many_heads,
    draw_short,
)
from harness.verdict import refusal, report

HALF = ["bf16", "fp16"]
# Each target's dtypes, and how many problems each of its tests draws.
PLAN = [
    (targets.UNFUSED_CPU, ["fp64"], 3),  # it also takes all of flash's
    (targets.FLASH_CPU, ["fp32", "fp32", *HALF], 10),
    (targets.UNFUSED_GPU, ["fp32", "fp64", *HALF], 8),
    (targets.SM90, HALF, 30),
    (targets.SM80, HALF, 16),
    *((target, HALF, 8) for target in targets.SM80_SMALL),
    (targets.FUSED, HALF, 4),  # cuDNN takes about a second to plan each
]


def draws(target, sizes, kind, dtypes, count):
    """Decorates a test of one case."""
    salt = f"{SEED} {target.name} {sizes} {kind}"
    # Hypothesis's own draws shrink well but resemble each other, which a few dozen cannot afford.
    randoms = st.integers(0, 2**62).map(lambda number: Random(f"{salt} {number}"))
    if not target.is_gpu:
        randoms |= st.randoms(use_true_random=False)
    cases = randoms.map(lambda rng: draw_case(rng, HEAD_SIZES[sizes], dtypes, kind == "featured"))
    phases = [Phase.generate] if target.is_gpu else [Phase.generate, Phase.shrink]
    limits = settings(
        max_examples=max(round(count * SCALE), 2),
        phases=phases,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    return lambda test: seed(zlib.crc32(salt.encode()))(limits(given(cases)(test)))


@pytest.mark.parametrize("kind", ["plain", "featured"])
@pytest.mark.parametrize("sizes", HEAD_SIZES)
@pytest.mark.parametrize(("target", "dtypes", "count"), [t.param(*rest) for t, *rest in PLAN])
def test_drawn(target, dtypes, count, sizes, kind):
    target.require()
    if target is targets.FUSED and sizes == "dodd":
        sizes = "d64"  # cuDNN has no odd head sizes
    failures, accepted = [], []

    @draws(target, sizes, kind, dtypes, count)
    def holds(case):
        assume(case.has_visible_rows or target is not targets.FUSED)  # it has few to spare
        try:
            line = failure(case, target)
            if target is targets.FLASH_CPU:
                line = line or failure(case, targets.UNFUSED_CPU)
        except te_attn.NoBackendError as error:
            assume(target is not targets.FUSED)  # the others must take every one
            line = refusal(case, target, error)
        accepted.append(case)
        failures.append(line)
        assert target.is_gpu or not line, line  # a GPU reports all its failures, unshrunk

    holds()
    report(failures)
    exercised = sum(case.has_visible_rows for case in accepted)
    assert exercised >= count * SCALE // 2, f"{target.name} was hardly exercised"


# The dtypes of each of our own backends, and how many problems each test below draws for it.
OWN = [
    (targets.UNFUSED_CPU, ["fp64", "fp32"], 2),
    (targets.FLASH_CPU, ["fp32", *HALF], 3),
    (targets.UNFUSED_GPU, ["fp32", *HALF], 2),
    (targets.SM90, HALF, 10),
    (targets.SM80, HALF, 5),
    *((target, HALF, 2) for target in targets.SM80_SMALL),
]
on_own_backends = pytest.mark.parametrize(
    ("target", "dtypes", "count"), [target.param(*rest) for target, *rest in OWN]
)
ANY_SIZE = [size for name in ("d64", "d128", "d192", "d256") for size in HEAD_SIZES[name] * 5]
ANY_SIZE += HEAD_SIZES["dmixed"]


def check_drawn(target, salt, count, draw):
    random = Random(f"{SEED} {target.name} {salt}")
    check([draw(random) for _ in range(max(round(count * SCALE), 1))], target)


@pytest.mark.parametrize("size", [16, 32, 40, 48, 72, 80, 88, 96, 160, 192])
@on_own_backends
def test_head_size(target, dtypes, count, size):
    def draw(random):
        return draw_case(random, [(size, size)], dtypes, featured=random.random() < 0.4)

    check_drawn(target, size, count, draw)


FEATURES = {
    "mask": {"mask_type": "arbitrary"},
    "softcap": {"softcap": 3.0},
    "alibi": {"bias_type": "alibi"},
    "dropout": {"dropout": 0.2},
    "bias": {"bias_type": "post_scale_bias", "bias_axes": "1hqk"},
    "bias_dropout": {"bias_type": "post_scale_bias", "bias_axes": "b11k", "dropout": 0.2},
}


@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.parametrize(
    ("head_qk", "head_v"),
    [*((size, size) for size in (32, 40, 64, 72, 96, 128, 160, 192, 256)), (192, 128)],
)
@targets.on([targets.FLASH_GPU])
def test_feature_at_head_size(target, head_qk, head_v, feature):
    """Each pair has kernels of its own, and enough heads of these lengths reach all their tiles."""
    shapes = [(20, length) for length in (14, 30, 60, 90, 185, 250)] + [(8, 384), (2, 600)]
    cases = []
    for batch, length in shapes:
        whole = Case(length, length, batch, 8, 8, head_qk, head_v, **FEATURES[feature])
        cases.append(whole)
        if feature != "mask":
            lengths = tuple(length - 7 * entry % length for entry in range(batch))
            holes = {"lengths_q": lengths, "lengths_kv": lengths, "padding": "holes"}
            cases.append(whole.but(mask_type="padding", **holes))
    check([case.but(backward=way) for case in cases for way in ("one_pass", "two_pass")], target)


@on_own_backends
def test_short_sequences_with_grouped_heads(target, dtypes, count):
    check_drawn(target, "short", 6 * count, lambda random: draw_short(random, ANY_SIZE, dtypes))


@pytest.mark.parametrize("size", [32, 48, 64, 80, 96, 128])
@targets.on([targets.SM90])
def test_enough_heads_for_every_tile(target, size):
    check_drawn(target, f"many {size}", 24, lambda rng: draw_many_heads(rng, [(size, size)], HALF))


@pytest.mark.parametrize("paged", [False, True], ids=["unpaged", "paged"])
@on_own_backends
def test_few_queries_over_many_keys(target, dtypes, count, paged):
    def draw(random):
        return draw_long_keys(random, ANY_SIZE, dtypes, paged, 2 ** (23 if target.is_gpu else 21))

    check_drawn(target, paged, 3 * count, draw)


@pytest.mark.parametrize("kind", KINDS)
@on_own_backends
def test_wide_heads(target, dtypes, count, kind):
    check_drawn(target, kind, count, lambda random: KINDS[kind](random, WIDE_HEAD_SIZES, dtypes))


@pytest.mark.parametrize("kind", KINDS)
@on_own_backends
def test_values_in_keys(target, dtypes, count, kind):
    """As in absorbed MLA, where v is a view of k's first columns."""

    def draw(random):
        case = KINDS[kind](random, LATENT_HEAD_SIZES, dtypes)
        return case.but(values_in_keys=True, packing="", declared=False)

    check_drawn(target, f"latent {kind}", max(count // 2, 1), draw)


@pytest.mark.parametrize("sizes", FLOAT32_HEAD_SIZES, ids=lambda sizes: "d{}-{}".format(*sizes[0]))
@targets.on([*targets.FLASH_FAMILIES, targets.SM80_SMALL[0]])
def test_float32_on_tensor_cores(target, sizes):
    """The CPU's kernels draw float32 in the tests above."""
    random = Random(f"{SEED} {target.name} {sizes}")
    kinds = [*KINDS.values()] * max(round(SCALE), 1)
    check([draw(random, sizes, ["fp32"]) for draw in kinds], target)


def step(batch, keys, heads, kv_heads, head_qk, head_v, **changes):
    """One query for each sequence, over caches that differ in length."""
    lengths = tuple(keys - 37 * entry % keys for entry in range(batch))
    rows = {
        "lengths_q": (1,) * batch,
        "lengths_kv": lengths,
        "mask_type": "padding_causal_bottom_right",
    }
    return Case(1, keys, batch, heads, kv_heads, head_qk, head_v, train=False, **rows | changes)


# Ways to share out the work that only large problems get, and that the draws therefore miss.
SCHEDULES = {
    "split_queries": Case(2100, 2100, 1, 1, 1, mask_type="causal"),
    "split_queries_of_few_keys": Case(2100, 77, 1, 2, 2, 128, 128),
    "one_warp_for_each_cache": step(75, 1100, 4, 4, 64, 64),
    "more_splits_than_one_wave": step(20, 1100, 8, 4, 128, 128),
    "long_runs_of_pages": step(3, 1100, 8, 2, 128, 128, page_size=48),
    "latent_many_sequences": step(140, 200, 70, 1, 576, 512, values_in_keys=True),
    "latent_pages": step(3, 1100, 70, 1, 576, 512, values_in_keys=True, page_size=64),
    "latent_odd_pages": step(3, 1100, 70, 1, 576, 512, values_in_keys=True, page_size=7),
    "latent_512": step(3, 1100, 16, 1, 512, 512, values_in_keys=True),
    "latent_384": step(140, 300, 16, 1, 320, 256, values_in_keys=True),
}


@pytest.mark.parametrize("name", SCHEDULES)
@targets.on(targets.FLASH_FAMILIES)
def test_schedule(target, name):
    check([SCHEDULES[name]], target)


LENGTHS = {"lengths_q": (200, 77), "lengths_kv": (200, 77)}
ESSENTIALS = {
    "full": Case(200, 200),
    "causal": Case(200, 200, mask_type="causal", dtype="fp16"),
    "padding": Case(200, 200, mask_type="padding", **LENGTHS),
    "padding_causal": Case(200, 200, mask_type="padding_causal", padding="right", **LENGTHS),
    "thd": packed([130, 0, 57], gap=8),
    "qkv": Case(200, 200, format="sbhd", packing="3hd", declared=True),
    "kv_gqa": Case(100, 200, kv_heads=2, packing="h2d", mask_type="causal_bottom_right"),
    "window": Case(200, 200, mask_type="causal", window=(50, 0)),
    "bias": Case(200, 200, bias_type="post_scale_bias", bias_axes="1hqk"),
    "alibi": Case(200, 200, mask_type="causal", bias_type="alibi"),
    "dropout": Case(200, 200, mask_type="causal", dropout=0.2),
}


@pytest.mark.parametrize("name", ESSENTIALS)
@targets.on(targets.BACKENDS)
def test_essential(target, name):
    """No backend may decline these, fused included."""
    report([failure(ESSENTIALS[name], target)])


@pytest.mark.parametrize("backward", ["one_pass", "two_pass"])
@pytest.mark.parametrize("sizes", ["d64", "d128", "d192", "d256"])
@targets.on([*targets.FLASH_FAMILIES, *targets.SM80_SMALL])
def test_ladder(target, sizes, backward):
    """From one whole tile upward, so that the first failure of a new kernel is a simple one."""
    base = Case(128, 128, 1, 1, 1, *HEAD_SIZES[sizes][0], lse=True, backward=backward)
    cases = [
        base,
        base.but(seq_kv=768),
        base.but(seq_q=768),
        base.but(seq_q=512, seq_kv=512, mask_type="causal"),
        base.but(seq_q=113, seq_kv=203, dtype="fp16"),
        base.but(seq_q=300, seq_kv=300, batch=2, heads=4, kv_heads=2, mask_type="causal"),
        base.but(seq_q=650, seq_kv=650, bias_type="post_scale_bias", dropout=0.1),
        base.but(seq_q=1, seq_kv=650, heads=4, train=False),
        base.but(seq_q=5, seq_kv=650, dropout=0.25),
    ]
    check(cases, target)
