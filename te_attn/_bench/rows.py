"""The benchmark's rows."""

from __future__ import annotations

import fnmatch
import itertools
import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from te_attn._bench.eight_bits import eight_bit_rows
from te_attn._bench.field import draw_field_rows, field_rows, other_wide_rows, wide_rows
from te_attn._bench.flexible import flexible_rows
from te_attn._bench.workload import Workload, make_row
from te_attn._core.options import MASK_TYPES

_PACKED_TOKENS = 32768
_MASKS = {"full": "no_mask", "causal": "causal"}


def _packed(group: str, name: str, draw: Callable[[random.Random], float]) -> Workload:
    rng = random.Random(0)
    lengths: list[int] = []
    while room := _PACKED_TOKENS - sum(lengths):
        lengths.append(min(int(draw(rng)), room))
    packing = {"format": "thd", "mask_type": "padding_causal", "lengths": tuple(lengths)}
    return make_row(group, name, len(lengths), max(lengths), (32, 8), 128, **packing)


def _dense() -> Iterator[Workload]:
    """16384 tokens and a hidden size of 2048, as in the FlashAttention papers."""
    for head, mask, seq in itertools.product((64, 128, 256), _MASKS, (1024, 4096, 16384)):
        name, heads = f"d{head}-s{seq // 1024}k-{mask}", 2048 // head
        yield make_row(
            "dense", name, 16384 // seq, seq, (heads, heads), head, mask_type=_MASKS[mask]
        )


def _short() -> Iterator[Workload]:
    """Too little work to fill a large GPU for long."""
    for head, mask, (batch, seq) in itertools.product(
        (64, 128, 256), _MASKS, ((32, 256), (1, 1024))
    ):
        name = f"short-d{head}-{batch}x{seq}-{mask}"
        yield make_row("short", name, batch, seq, (16, 16), head, mask_type=_MASKS[mask])


def _regular() -> Iterator[Workload]:
    row = partial(make_row, "regular")
    yield row("gpt3-5b", 4, 2048, (32, 32), 128)
    yield row("llama3-8b", 2, 8192, (32, 8), 128)
    yield row("llama3-deterministic", 2, 8192, (32, 8), 128, deterministic=True)
    yield row("mistral-window", 1, 16384, (32, 8), 128, window=4095)
    yield row("mla", 1, 8192, (32, 32), 192, head_v=128)
    yield _packed(
        "regular", "packed-docs", lambda rng: min(max(rng.lognormvariate(6.7, 1.1), 32), 8192)
    )


def _irregular() -> Iterator[Workload]:
    row = partial(make_row, "irregular")
    lengths = tuple(random.Random(0).choices(range(64, 513), k=64))
    yield _packed("irregular", "packed-short", lambda rng: rng.randint(16, 256))
    yield row("bert-padded", 64, 512, (16, 16), 64, mask_type="padding", lengths=lengths)
    yield row("gpt2-dropout", 16, 1024, (12, 12), 64, dropout=0.1)
    yield row("gemma2-softcap", 2, 8192, (16, 8), 256, window=4095, softcap=50.0)
    yield row("gpt-oss-sink", 2, 8192, (64, 8), 64, window=127, sink=True)
    yield row("alibi", 4, 4096, (32, 32), 128, bias_type="alibi")
    yield row("t5-bias", 8, 2048, (16, 16), 64, mask_type="no_mask", bias_type="post_scale_bias")
    yield row("block-mask", 1, 16384, (16, 16), 128, mask_type="arbitrary")


def _biases() -> Iterator[Workload]:
    """The t5-bias row, changed in one way at a time."""
    row = partial(make_row, "biases", batch=8, seq=2048, heads=(16, 16), head=64)
    row = partial(row, mask_type="no_mask", bias_type="post_scale_bias")
    yield row("bias-d128", head=128)
    yield row("bias-dropout", dropout=0.1)
    yield row("bias-odd-length", seq=2047)
    yield row("bias-by-key", key_bias=True)
    yield row("bias-float32", float32_bias=True)


def _features() -> Iterator[Workload]:
    """Masks, dropout and biases on short sequences, and at the less common head sizes."""
    row = partial(make_row, "features", mask_type="no_mask")

    def padded(name: str, batch: int, seq: int, heads: int, head: int, dropout: float) -> Workload:
        lengths = tuple(random.Random(0).choices(range(seq // 2, seq + 1), k=batch))
        padding = {"mask_type": "padding", "lengths": lengths, "padding_mask": True}
        return row(name, batch, seq, (heads, heads), head, dropout=dropout, **padding)

    yield padded("query-encoder", 1024, 32, 12, 64, dropout=0)
    yield padded("minilm-padded", 256, 128, 12, 32, dropout=0)
    yield padded("bert-dropout", 256, 128, 12, 64, dropout=0.1)
    yield padded("siglip-padded", 32, 1024, 16, 72, dropout=0)
    yield row("sasrec-dropout", 2048, 50, (2, 2), 32, mask_type="causal", dropout=0.2)
    yield row("beit-bias", 128, 197, (12, 12), 64, bias_type="post_scale_bias")
    yield row("t5-3b-dropout", 16, 512, (32, 32), 128, bias_type="post_scale_bias", dropout=0.1)
    yield row("d160-by-key", 16, 1024, (8, 8), 160, bias_type="post_scale_bias", key_bias=True)
    yield row("mla-mask", 1, 4096, (32, 32), 192, head_v=128, mask_type="arbitrary")
    yield row("d256-mask", 2, 4096, (16, 16), 256, mask_type="arbitrary")


def _decode() -> Iterator[Workload]:
    for batch, keys in ((32, 8192), (1, 65536)):
        step = {"seq_q": 1, "mask_type": "no_mask", "modes": ("forward",)}
        row = make_row("decode", f"decode-b{batch}", batch, keys, (32, 8), 128, **step)
        yield row
        yield replace(row, name=f"{row.name}-paged", page_size=256)


def _step() -> Iterator[Workload]:
    yield make_row("step", "gpt3-5b-step", 4, 2048, (32, 32), 128, layers=4, modes=("train",))


def _host() -> Iterator[Workload]:
    small = make_row("host", "small-call", 1, 64, (2, 2), 64, host_time=True)
    yield small
    yield replace(small, name="small-dropout", mask_type="no_mask", dropout=0.1)
    yield replace(
        small, name="small-padding", mask_type="padding", lengths=(64,), padding_mask=True
    )
    step = replace(small, seq_q=1, seq_kv=2048, mask_type="no_mask", modes=("forward",))
    yield replace(step, name="small-new-length", growing_keys=True)


def _cpu() -> Iterator[Workload]:
    row = partial(make_row, "cpu", heads=(12, 12), head=64, dtype="float32")
    yield row("cpu-s512-causal", 8, 512)
    yield row("cpu-s4k-causal", 1, 4096)
    yield row("cpu-s4k-window", 1, 4096, window=255)


def _random() -> Iterator[Workload]:
    """Problems that the ranking was not made from, to see how well the selector chooses."""
    rows = [*_mixed_features(random.Random(1225)), *draw_field_rows(1226)]
    for index, row in enumerate(rows):
        mode = row.modes[index % len(row.modes)]
        yield replace(row, name=f"random-{index:02}", group="random", modes=(mode,))


def _mixed_features(rng: random.Random) -> Iterator[Workload]:
    biases = ("no_bias", "post_scale_bias", "no_bias", "alibi", "no_bias", "pre_scale_bias")
    bias_kinds = itertools.cycle([(), ("key",), ("float32",), ("odd",), ("float32", "key", "odd")])
    for index, mask, bias in zip(range(42), itertools.cycle(MASK_TYPES), itertools.cycle(biases)):
        longest = 4096 if bias.endswith("scale_bias") else 32768  # the bias is quadratic
        seq = 8 * round(math.exp(rng.uniform(math.log(64), math.log(longest))) / 8)
        batch = max(1, rng.choice((2048, 8192, 32768)) // seq)
        heads = rng.choice(((8, 8), (16, 16), (16, 4), (12, 12), (32, 8)))
        head = rng.choice((32, 64, 80, 96, 128, 128, 256))
        kind = next(bias_kinds) if bias.endswith("scale_bias") else ()
        seq -= 3 * ("odd" in kind)
        padded = "padding" in mask
        packable = padded and not bias.endswith("scale_bias")
        seq_q = max(8, seq // 32 * 8) if mask == "causal_bottom_right" else seq
        yield make_row(
            "random",
            f"mixed-{index}",
            batch,
            seq,
            heads,
            head,
            seq_q=seq_q,
            dtype=rng.choice(("bfloat16", "float16")),
            format=rng.choice(("bshd", "sbhd", *("thd", "thd") * packable)),
            packed_qkv=heads[0] == heads[1] and seq_q == seq and rng.random() < 0.5,
            lengths=tuple(rng.randint(seq // 4, seq) for _ in range(batch * padded)),
            mask_type=mask,
            window=seq // 8 if "causal" in mask and rng.random() < 0.25 else -1,
            bias_type=bias,
            key_bias="key" in kind,
            float32_bias="float32" in kind,
            modes=(rng.choice(("forward", "train")),),
        )


_KERNELS = ("flash", "fused", "cudnn", "fa2")
_AGAINST_EVERY_PEER = ("auto", "cudnn", "fa2", "efficient", "fa4", "flex")

# Who runs each group's rows, unless the user says.
GROUPS: dict[str, tuple[str, ...]] = {
    "field": _AGAINST_EVERY_PEER,
    "field-random": _AGAINST_EVERY_PEER,
    "wide": ("auto", "efficient"),
    "wide-other": ("auto", "efficient"),
    "flexible": ("auto", "flex"),
    "dense": _KERNELS,
    "short": _KERNELS,
    "regular": _KERNELS,
    "irregular": _KERNELS,
    "biases": ("flash", "fused", "sdpa"),
    "features": ("auto", "sdpa", "efficient", "fa2", "fa4", "flex"),
    "decode": _KERNELS,
    "eight-bits": ("flash", "e4m3", "fp8", "cudnn-fp8"),
    "step": ("auto", "sdpa", "plain"),
    "host": ("auto", "sdpa"),
    "random": ("auto", "tuned", "flash", "fused"),
    "cpu": ("flash", "sdpa"),
}


def all_rows(seed: int = 0) -> list[Workload]:
    """The seed draws the field-random group."""
    others = [_dense, _short, _regular, _irregular, _biases, _features, _decode]
    others += [_step, _host, _random, _cpu]
    field = [
        *field_rows(),
        *draw_field_rows(seed),
        *wide_rows(),
        *other_wide_rows(),
        *flexible_rows(),
    ]
    field += eight_bit_rows()
    return field + [row for rows in others for row in rows()]


def find_rows(patterns: Sequence[str], seed: int = 0) -> list[Workload]:
    """The rows whose group or name matches one of the patterns, in the patterns' order."""
    rows = all_rows(seed)
    found: list[Workload] = []
    for pattern in patterns:
        matches = [
            row for row in rows if pattern == row.group or fnmatch.fnmatch(row.name, pattern)
        ]
        if not matches:
            raise ValueError(
                f"no row matches {pattern!r}; the groups are {', '.join(GROUPS)}, and --list "
                "names the rows"
            )
        found += matches
    return list(dict.fromkeys(found))
