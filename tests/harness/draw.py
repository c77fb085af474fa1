"""Draws whole problems. Every choice comes from one `random.Random`, which hypothesis may drive."""

import os
from functools import partial

from harness.case import Case, round_up

SCALE = float(os.environ.get("TE_ATTN_TEST_SCALE", 1))
SEED = os.environ.get("TE_ATTN_TEST_SEED", "")
HEAD_SIZES = {
    "d64": [(64, 64)],
    "d128": [(128, 128)],
    "d192": [(192, 128)],
    "d256": [(256, 256)],
    "dmixed": [(d, d) for d in (8, 16, 32, 40, 48, 72, 80, 88, 96, 136, 160, 192, 200, 248)]
    + [(64, 128), (128, 64), (96, 32), (256, 64), (32, 256)],
    "dodd": [(1, 1), (7, 7), (20, 20), (59, 59), (100, 36), (64, 3), (111, 111), (250, 255)],
}
WIDE_HEAD_SIZES = [(512, 512), (576, 512), (320, 320), (264, 8), (64, 512), (575, 259)]
LATENT_HEAD_SIZES = [(576, 512), (576, 512), (512, 512), (320, 256), (520, 8)]
# For each size of flash's float32 kernels, heads that run in it.
FLOAT32_HEAD_SIZES = [
    [(32, 32), (1, 1), (20, 7)],
    [(64, 64), (40, 40), (59, 3)],
    [(96, 96), (72, 80)],
    [(128, 128), (111, 111), (64, 128)],
    [(192, 128), (160, 160)],
    [(256, 256), (32, 250)],
    [(384, 384), (264, 320)],
    [(512, 512), (64, 500)],
    [(576, 512), (575, 259)],
]
HEADS = [(1, 1), (2, 2), (2, 1), (3, 3), (3, 1), (4, 2), (6, 2), (8, 1)]
GROUPED_HEADS = [(2, 1), (3, 1), (4, 2), (6, 2), (7, 1), (8, 1), (8, 2), (16, 1), (16, 4)]
VALUES = ["normal"] * 3 + ["peaked", "large", "common_key"]
TILE_SIZES = [16, 48, 64, 80, 96, 128, 128, 176, 192, 256]
MASK_TYPES = ["no_mask", "causal", "causal_bottom_right"]
PADDING_MASK_TYPES = ["padding", "padding_causal", "padding_causal_bottom_right"]
BROADCASTS = ["bhqk", "1hqk", "b1qk", "11qk"] * 3 + [
    b + h + q + k for b in "b1" for h in "h1" for q, k in ("1k", "1k", "q1", "11")
]
LONGEST = 620


def draw_case(random, head_sizes, dtypes, featured, longest=LONGEST):
    """A plain case has at most causality, a window and lengths; a featured one has more."""
    features = _draw_features(random) if featured else set()
    return _draw_rest(random, _draw_sizes(random, head_sizes, dtypes, longest), features)


def draw_short(random, head_sizes, dtypes):
    """Many sequences of 1 to 64 tokens with grouped heads, several of which fit one tile."""
    seq_q = random.randint(1, random.choice([4, 16, 64]))
    seq_kv = random.randint(1, 64) if _chance(random, 40) else seq_q
    sizes = (random.randint(1, 24), *random.choice(GROUPED_HEADS), *random.choice(head_sizes))
    features = _draw_features(random) if _chance(random, 40) else set()
    case = Case(seq_q, seq_kv, *sizes, dtype=random.choice(dtypes))
    return _draw_rest(random, case, features, keep_groups=True)


def draw_many_heads(random, head_sizes, dtypes):
    """Enough work to fill a GPU, so that the tile which fits the lengths best is the one chosen."""
    seq_kv = random.randint(49, random.choice([130, 260, 420]))
    seq_q = random.randint(1, seq_kv) if _chance(random, 30) else seq_kv
    kv_heads, group = random.choice([(24, 1), (32, 1), (8, 4), (3, 7), (2, 16)])
    batch = min(2**23 // (kv_heads * group * max(seq_q, 64) * seq_kv) + 2, 16)
    case = Case(seq_q, seq_kv, batch, kv_heads * group, kv_heads, *random.choice(head_sizes))
    return _draw_rest(random, case.but(dtype=random.choice(dtypes)), set(), keep_groups=True)


def draw_long_keys(random, head_sizes, dtypes, paged, most_scores=2**24):
    """One to several hundred queries over thousands of keys, as in decoding and chunked prefill."""
    seq_q = random.randint(1, random.choice([1, 8, 20, 70, 150, 500]))
    seq_kv = random.randint(1000, random.choice([2100, 4200, 9000]))
    batch, (heads, kv_heads) = random.randint(1, 4), random.choice(HEADS + GROUPED_HEADS)
    seq_q = min(seq_q, max(most_scores // (heads * seq_kv), 1))
    rows = max(seq_q, 32)  # with fewer, the keys outweigh the scores
    batch = min(batch, max(most_scores // (heads * rows * seq_kv), 1))
    sizes = (batch, heads, kv_heads, *random.choice(head_sizes))
    case = Case(seq_q, seq_kv, *sizes, dtype=random.choice(dtypes))
    features = _draw_features(random) - {"dropout"} if _chance(random, 40) else set()
    if paged:
        return _draw_pages(random, case, features - {"bias"})
    case = _draw_rest(random, case, features, keep_groups=True)
    if _chance(random, 75):  # from the top left, so few queries would see few keys
        mask_type = case.mask_type.removesuffix("_bottom_right")
        case = case.but(mask_type=mask_type.replace("causal", "causal_bottom_right"))
    return case.but(train=_chance(random, 30))


# A drawer for each kind of problem, of sizes that even the widest heads can afford.
KINDS = {
    "plain": partial(draw_case, featured=False, longest=300),
    "featured": partial(draw_case, featured=True, longest=300),
    "short": draw_short,
    "long keys": partial(draw_long_keys, paged=False, most_scores=2**19),
    "paged": partial(draw_long_keys, paged=True, most_scores=2**19),
}


def _draw_pages(random, case, features):
    lengths_q = (case.seq_q, *(random.randint(1, case.seq_q) for _ in range(case.batch - 1)))
    lengths_kv = (case.seq_kv, *(random.randint(new, case.seq_kv) for new in lengths_q[1:]))
    case = case.but(
        page_size=random.choice([1, 7, 16, 16, 32, 48, 64, 128, 256]),
        format=random.choice(["bshd", "sbhd", "thd"]),
        mask_type="padding_causal_bottom_right",
        lengths_q=lengths_q,
        lengths_kv=lengths_kv,
        window=(random.randint(0, 2000), 0) if _chance(random, 30) else None,
        train=False,
        values=random.choice(VALUES),
        seed=random.randint(0, 999),
    )
    return _with_score_features(random, case, features)


def _with_score_features(random, case, features):
    for name in sorted(features & SCORE_FEATURES.keys()):
        case = case.but(**SCORE_FEATURES[name](random))
    return case


def _draw_rest(random, case, features, keep_groups=False):
    case = _draw_visibility(random, case, features)
    case = _draw_storage(random, case, keep_groups)
    case = _with_score_features(random, case, features)
    deterministic = _chance(random, 20)
    return case.but(
        scale=random.choice([None, None, None, 0.02, round(3 * case.head_qk**-0.5, 3)]),
        lse=_chance(random, 40),
        train=not _chance(random, 10),
        deterministic=deterministic,
        backward="" if deterministic else random.choice(["", "one_pass", "two_pass"]),
        values=random.choice(VALUES),
        seed=random.randint(0, 999),
    )


def _chance(random, percent):
    return random.randint(1, 100) > 100 - percent


def _draw_length(random, longest):
    kind = random.choice(["any"] * 5 + ["edge"] * 3 + ["long"] * 2 + ["short", "short", "tiny"])
    if kind == "edge":
        tile = random.choice(TILE_SIZES)
        edge = tile * random.randint(1, max(longest // tile, 1))
        return min(edge + random.choice([0, 0, -1, 1]), longest)
    ranges = {
        "any": (0, longest),
        "long": (longest * 7 // 8, longest),
        "short": (1, 40),
        "tiny": (0, 2),
    }
    return min(random.randint(*ranges[kind]), longest)


def _draw_sizes(random, head_sizes, dtypes, longest):
    seq_q = _draw_length(random, longest)
    seq_kv = _draw_length(random, longest) if _chance(random, 55) else seq_q
    batch = random.choice([1, 2, 2, 3, 3, 5] if max(seq_q, seq_kv) < 300 else [1, 2, 2, 3])
    return Case(
        seq_q,
        seq_kv,
        batch,
        *random.choice(HEADS),
        *random.choice(head_sizes),
        dtype=random.choice(dtypes),
    )


def _draw_visibility(random, case, features):
    if "arbitrary" in features:
        case = _draw_padding(random, case) if _chance(random, 20) else case
        case = case.but(
            mask_type="arbitrary",
            mask_axes=random.choice(BROADCASTS),
            mask_pattern=random.choice(["random", "blocks", "ragged_blocks"]),
            prepared=_chance(random, 30),
        )
    elif "padding_mask" in features:
        padding = random.choice(["right", "left", "both", "holes"])
        case = _draw_padding(random, case).but(padding=padding)
    elif _chance(random, 50):
        case = _draw_padding(random, case)
    else:
        case = case.but(mask_type=random.choice(MASK_TYPES))

    is_causal = "causal" in case.mask_type
    if _chance(random, 35):
        left, right = (_draw_length(random, random.choice([20, 300])) for _ in range(2))
        one_sided = [(left, None), (None, right), (None, 0)]
        window = (left, 0) if is_causal else random.choice([(left, right)] * 3 + one_sided)
        case = case.but(window=window)
    return case if is_causal else case.but(bottom_right=random.choice([None, False, True]))


def _draw_padding(random, case):
    def lengths(rows):
        return tuple(
            rows if _chance(random, 25) else _draw_length(random, rows) for _ in range(case.batch)
        )

    lengths_q = lengths(case.seq_q)
    is_self = case.seq_q == case.seq_kv and not _chance(random, 25)
    return case.but(
        mask_type=random.choice(PADDING_MASK_TYPES),
        lengths_q=lengths_q,
        lengths_kv=lengths_q if is_self else lengths(case.seq_kv),
        garbage=random.choice(["nan", "nan", "nan", "inf"]),
    )


def _draw_storage(random, case, keep_groups):
    if case.is_padded and case.padding == "cu_seqlens" and _chance(random, 60):
        gap = random.choice([0, 0, 4, 7, 64])
        case = case.but(
            format="thd",
            gap=gap,
            tail=random.choice([0, 0, 3, 150]),
            max_seqlen=case.mask_type == "arbitrary" or not _chance(random, 20),
            seq_q=round_up(case.seq_q, gap or 1),
            seq_kv=round_up(case.seq_kv, gap or 1),
        )
    else:
        case = case.but(format=random.choice(["bshd", "sbhd"]))

    packings = ["", ""]
    if case.head_qk == case.head_v:
        packings += ["2hd", "h2d"]
        if (case.seq_q, case.lengths_q) == (case.seq_kv, case.lengths_kv) and not keep_groups:
            packings += ["3hd", "h3d"] * 2
    if packing := random.choice(packings):
        kv_heads = case.heads if "3" in packing else case.kv_heads
        return case.but(packing=packing, declared=_chance(random, 50), kv_heads=kv_heads)
    memories = ["dense"] * 4 + ["transposed", "transposed", "sliced", "misaligned", "strided"]
    return case.but(memory=random.choice(memories))


def _draw_features(random):
    names = [*SCORE_FEATURES, "bias", "arbitrary", "padding_mask"]
    features = {random.choice(names) for _ in range(random.choice([1, 1, 2, 3, 6]))}
    return features - {"alibi"} if "bias" in features else features


SCORE_FEATURES = {
    "bias": lambda random: {
        "bias_type": random.choice(["post_scale_bias", "post_scale_bias", "pre_scale_bias"]),
        "bias_axes": random.choice(BROADCASTS),
        "bias_fp32": _chance(random, 30),
        "bias_grad": not _chance(random, 20),
        "max_seqlen": True,  # it gives a packed batch's bias its shape
    },
    "alibi": lambda random: {"bias_type": "alibi", "slope_axes": random.choice(["", "h", "bh"])},
    "softcap": lambda random: {"softcap": random.choice([1.5, 5.0, 30.0])},
    "sink": lambda random: {"softmax_type": random.choice(["learnable"] * 2 + ["off-by-one"])},
    "dropout": lambda random: {"dropout": random.choice([0.1, 0.25, 0.6])},
    "max_logit": lambda random: {"max_logit": True},
}
