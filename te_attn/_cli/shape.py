"""The flags that describe one attention call."""

from __future__ import annotations

import argparse
import random
from types import SimpleNamespace

from te_attn._bench.workload import Workload
from te_attn._core.options import BIAS_TYPES, MASK_TYPES

_LARGEST = 2**31 - 1  # kernels count in 32 bits
_MOST_LENGTHS = 1 << 24
_DTYPES = {
    "bf16": "bfloat16",
    "fp16": "float16",
    "half": "float16",
    "fp32": "float32",
    "fp64": "float64",
}


def positive(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) <= _LARGEST:
        raise argparse.ArgumentTypeError(
            f"expected a positive whole number up to {_LARGEST}, got {text!r}"
        )
    return int(text)


def _dtype(text: str) -> str:
    name = _DTYPES.get(text.lower(), text.lower())
    if name not in _DTYPES.values():
        raise argparse.ArgumentTypeError(f"expected bf16, fp16, fp32 or fp64, got {text!r}")
    return name


# Each flag's default, and its arguments for argparse.
_FLAGS: dict[str, tuple[object, dict]] = {
    "dtype": (None, {"type": _dtype, "help": "bf16 on a GPU, fp32 on the CPU; or fp16, fp64"}),
    "batch": (2, {"type": positive}),
    "seq_len": (2048, {"type": positive}),
    "kv_len": (None, {"type": positive, "help": "keys, if not --seq-len"}),
    "heads": (16, {"type": positive}),
    "kv_heads": (None, {"type": positive, "help": "key heads, if not --heads"}),
    "head_dim": (128, {"type": positive}),
    "head_dim_v": (None, {"type": positive, "help": "of the values, if not --head-dim"}),
    "format": ("bshd", {"type": str.lower, "choices": ("bshd", "sbhd", "thd")}),
    "mask": ("causal", {"type": str.lower, "choices": MASK_TYPES}),
    "window": (-1, {"type": int, "help": "earlier keys that a causal query sees"}),
    "bias": ("no_bias", {"type": str.lower, "choices": BIAS_TYPES}),
    "dropout": (0.0, {"type": float}),
    "softcap": (0.0, {"type": float}),
    "sink": (False, {"action": "store_true", "help": "a learnable softmax offset"}),
    "deterministic": (False, {"action": "store_true"}),
}


def add_arguments(parser: argparse.ArgumentParser, title: str) -> None:
    group = parser.add_argument_group(title)
    for name, (default, options) in _FLAGS.items():
        options = {"help": f"default: {default}"} | options
        group.add_argument("--" + name.replace("_", "-"), default=argparse.SUPPRESS, **options)


def is_given(arguments: argparse.Namespace) -> bool:
    return any(name in arguments for name in _FLAGS)


def workload(arguments: argparse.Namespace, on_gpu: bool) -> Workload:
    flags = SimpleNamespace(**{name: flag[0] for name, flag in _FLAGS.items()} | vars(arguments))
    mask = flags.mask
    if flags.format == "thd" and "padding" not in mask and mask != "arbitrary":
        mask = "padding" if mask == "no_mask" else f"padding_{mask}"
    if flags.window >= 0 and "causal" not in mask:
        raise ValueError(f"--window needs a causal mask, got {mask}")
    if flags.heads % (flags.kv_heads or 1):
        raise ValueError(f"--kv-heads must divide --heads, got {flags.kv_heads} and {flags.heads}")
    if not 0 <= flags.dropout < 1:
        raise ValueError(f"--dropout must be at least 0 and below 1, got {flags.dropout}")
    if not -1 <= flags.window <= _LARGEST:
        raise ValueError(f"--window must be from 0 to {_LARGEST}, or -1, got {flags.window}")
    if not 0 <= flags.softcap < 3e38:
        raise ValueError(f"--softcap is {flags.softcap}; expected a finite number, at least 0")
    lengths = []
    if "padding" in mask or flags.format == "thd":
        if flags.batch > _MOST_LENGTHS:
            raise ValueError(f"--batch is at most {_MOST_LENGTHS} with lengths, got {flags.batch}")
        others = range((flags.seq_len + 1) // 2, flags.seq_len + 1)
        lengths = [flags.seq_len, *random.Random(0).choices(others, k=flags.batch - 1)]
    return Workload(
        name="custom",
        group="custom",
        batch=flags.batch,
        seq_q=flags.seq_len,
        seq_kv=flags.kv_len or flags.seq_len,
        heads=flags.heads,
        kv_heads=flags.kv_heads or flags.heads,
        head_qk=flags.head_dim,
        head_v=flags.head_dim_v or flags.head_dim,
        dtype=flags.dtype or ("bfloat16" if on_gpu else "float32"),
        format=flags.format,
        lengths=tuple(lengths),
        mask_type=mask,
        window=flags.window,
        bias_type=flags.bias,
        dropout=flags.dropout,
        softcap=flags.softcap,
        sink=flags.sink,
        deterministic=flags.deterministic,
    )
