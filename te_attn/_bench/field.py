"""Rows with the shapes of real models, and random shapes of the same kinds."""

from __future__ import annotations

import math
import random
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from te_attn._bench import activations
from te_attn._bench.workload import Workload, make_row

_FULL: dict[str, Any] = {"mask_type": "no_mask"}
_BIASED: dict[str, Any] = _FULL | {"bias_type": "post_scale_bias"}


def _serving(queries: int) -> dict[str, Any]:
    """The newest tokens of each sequence, over a cache."""
    mask_type = "no_mask" if queries == 1 else "causal_bottom_right"
    return {"seq_q": queries, "mask_type": mask_type, "modes": ("forward",)}


def field_rows() -> Iterator[Workload]:
    row = partial(make_row, "field")
    yield row("flux", 1, 4608, (24, 24), 128, **_FULL)
    yield row("wan-video", 1, 32760, (12, 12), 128, **_FULL)
    yield row("qwen3-235b", 1, 6000, (64, 4), 128)
    yield row("qwen3-next", 2, 4096, (16, 2), 256)
    yield row("whisper-encoder", 16, 1500, (20, 20), 64, **_FULL)
    yield row("llama-fp16", 4, 3000, (32, 8), 128, dtype="float16")
    yield row("small-batch", 1, 2048, (8, 2), 128)
    yield row("peaked", 2, 4096, (32, 8), 128, query_gain=8.0)
    real = partial(row, batch=8, seq=activations.TOKENS, heads=(9, 3), head=64)
    yield real("real-early", captured_layer=activations.EARLY_LAYER)
    yield real("real-late", captured_layer=activations.LATE_LAYER)

    yield row("siglip-d72", 32, 729, (16, 16), 72, **_FULL)
    yield row("qwen-vit-d80", 4, 4096, (16, 16), 80, **_FULL)
    yield row("phi3-d96", 4, 4096, (32, 32), 96)
    yield row("sd15-d40", 8, 4096, (8, 8), 40, **_FULL)
    yield row("sd15-d160", 32, 256, (8, 8), 160, **_FULL)
    yield row("minilm-d32", 128, 512, (12, 12), 32, **_FULL)
    yield row("d192", 2, 4096, (16, 16), 192)

    yield row("vit-b16", 256, 197, (12, 12), 64, **_FULL)
    yield row("clip-text", 1024, 77, (12, 12), 64)
    yield row("sdxl-cross", 8, 77, (10, 10), 64, seq_q=4096, **_FULL)
    yield row("perceiver", 4, 32768, (16, 16), 64, seq_q=64, **_FULL)
    yield row("swin", 4096, 49, (4, 4), 32, **_BIASED)
    yield row("evoformer", 384, 384, (4, 4), 32, **_BIASED)
    yield row("video-temporal", 4096, 16, (16, 16), 64, **_FULL)

    yield row("chunked-prefill", 1, 32768, (32, 8), 128, **_serving(512))
    yield row("chunk-64", 2, 32768, (32, 8), 128, **_serving(64))
    yield row("speculative", 16, 8192, (64, 8), 128, **_serving(5))
    yield row("decode-short", 8, 1024, (32, 8), 128, **_serving(1))
    yield row("decode-mha", 64, 2048, (32, 32), 128, **_serving(1))


def wide_rows() -> Iterator[Workload]:
    """Heads above 256, and float32."""
    row = partial(make_row, "wide")
    yield row("decode-mla", 32, 8192, (128, 1), 576, head_v=512, values_in_keys=True, **_serving(1))
    yield row("gemma4-d512", 1, 8192, (16, 2), 512)
    yield row("vae-d512", 2, 16384, (1, 1), 512, **_FULL)
    yield row("fp32-bert", 32, 512, (12, 12), 64, dtype="float32", **_FULL)
    yield row("fp32-gpt", 2, 4096, (16, 16), 128, dtype="float32")


def other_wide_rows() -> Iterator[Workload]:
    """Other shapes of those kinds."""
    row = partial(make_row, "wide-other")
    latent = {"head_v": 512, "values_in_keys": True, **_serving(1)}
    yield row("decode-mla-h16", 64, 4096, (16, 1), 576, **latent)
    yield row("decode-mla-paged", 32, 8192, (128, 1), 576, page_size=64, **latent)
    yield row("decode-d512", 16, 8192, (16, 2), 512, **_serving(1))
    yield row("d320", 2, 4096, (4, 4), 320, **_FULL)
    yield row("d576", 1, 4096, (16, 1), 576, head_v=512)
    yield row("d512-s1k", 8, 1024, (8, 8), 512)
    lengths = (1777, 3304, 372, 1260, 2294, 3925, 641, 2811)
    packing = {"format": "thd", "mask_type": "padding_causal", "lengths": lengths}
    yield row("d512-packed", len(lengths), max(lengths), (16, 2), 512, **packing)
    single = partial(row, dtype="float32")
    yield single("fp32-vit", 64, 197, (12, 12), 64, **_FULL)
    yield single("fp32-dropout", 32, 512, (12, 12), 64, dropout=0.1, **_FULL)
    yield single("fp32-swin", 2048, 49, (4, 4), 32, **_BIASED)
    yield single("fp32-d256", 2, 2048, (8, 8), 256)
    yield single("fp32-vae", 1, 4096, (1, 1), 512, **_FULL)
    yield single("fp32-decode", 16, 4096, (32, 8), 128, **_serving(1))


def draw_field_rows(seed: int) -> Iterator[Workload]:
    """Each is named for its kind and its sizes, so that saved results of two seeds never mix."""
    rng = random.Random(seed)
    counts = {_long: 6, _other_head_size: 6, _short: 5, _lopsided: 2, _over_a_cache: 5}
    for draw, count in counts.items():
        for _ in range(count):
            row = draw(rng)
            keys = f"x{row.seq_kv}" * (row.seq_kv != row.seq_q)
            words = [row.name, f"{row.batch}x{row.seq_q}{keys}", f"h{row.heads}.{row.kv_heads}"]
            marks = {
                f"d{row.head_qk}": True,
                "causal": row.causal,
                "bias": "bias" in row.features,
                "fp16": row.dtype == "float16",
                "peaked": row.query_gain != 1,
            }
            words += [mark for mark, is_present in marks.items() if is_present]
            yield replace(row, name="-".join(words))


_drawn_row = partial(make_row, "field-random")
_GROUPED_HEADS = ((8, 2), (14, 2), (16, 8), (24, 8), (28, 4), (32, 8), (40, 8), (64, 8), (64, 4))
_UNGROUPED_HEADS = tuple((heads, heads) for heads in (6, 8, 12, 16, 20, 24, 32))


def _between(rng: random.Random, low: int, high: int) -> int:
    """Every doubling is as likely. Half of the sizes are round, as a model's often are."""
    size = math.exp(rng.uniform(math.log(low), math.log(high)))
    return 2 ** round(math.log2(size)) if rng.random() < 0.5 else round(size)


def _self_attention(rng: random.Random, kind: str, seq: int, tokens: int, head: int) -> Workload:
    """Decoders often group their heads; encoders do not."""
    causal = rng.random() < 0.5
    heads = rng.choice(_GROUPED_HEADS * causal + _UNGROUPED_HEADS)
    dtype = "float16" if rng.random() < 0.2 else "bfloat16"
    mask = {} if causal else _FULL
    return _drawn_row(kind, max(1, tokens // seq), seq, heads, head, dtype=dtype, **mask)


def _long(rng: random.Random) -> Workload:
    seq, tokens = _between(rng, 1024, 16384), _between(rng, 2048, 32768)
    row = _self_attention(rng, "long", seq, tokens, rng.choice((64, 64, 128, 128, 128, 256)))
    return replace(row, query_gain=rng.choice((1.0, 1.0, 8.0)))


def _other_head_size(rng: random.Random) -> Workload:
    head = rng.choice((16, 32, 40, 48, 72, 80, 88, 96, 160, 192))
    return _self_attention(rng, "head", _between(rng, 256, 8192), _between(rng, 8192, 32768), head)


def _short(rng: random.Random) -> Workload:
    seq, tokens = _between(rng, 4, 260), _between(rng, 16384, 65536)
    row = _self_attention(rng, "brief", seq, tokens, rng.choice((32, 64, 64, 128)))
    return replace(row, **_BIASED) if not row.causal and rng.random() < 0.5 else row


def _lopsided(rng: random.Random) -> Workload:
    lengths = [_between(rng, 32, 512), _between(rng, 2048, 32768)]
    batch = max(1, _between(rng, 32768, 131072) // max(lengths))
    rng.shuffle(lengths)
    heads, head = rng.choice(_UNGROUPED_HEADS), rng.choice((64, 64, 128))
    return _drawn_row("cross", batch, lengths[0], heads, head, seq_q=lengths[1], **_FULL)


def _over_a_cache(rng: random.Random) -> Workload:
    queries = 1 if rng.random() < 0.3 else _between(rng, 2, 512)
    keys = _between(rng, 1024, 65536)
    batch = max(1, _between(rng, 8192, 131072) // keys)
    heads, head = rng.choice((*_GROUPED_HEADS, (32, 32))), rng.choice((64, 128, 128, 128, 256))
    return _drawn_row("serve", batch, keys, heads, head, **_serving(queries))
