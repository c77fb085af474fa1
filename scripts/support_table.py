"""Rewrites the support table in docs/backends.md from the backends' own rules."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from te_attn._core.capabilities import all_refusals
from te_attn._core.device import Device, made_up_device
from te_attn._core.problem import Problem
from te_attn._core.rules import BACKENDS
from te_attn._core.score.program import Program, ScoreFunction, Step

PAGE = Path(__file__).parents[1] / "docs/backends.md"
_TABLE = re.compile(r"^\| Call \|.*?\n(?=\n)", re.MULTILINE | re.DOTALL)
_DEVICES = ("cpu", "sm75", "sm80", "sm86", "sm89", "sm90", "sm100", "sm120")

_PLAIN = Problem(
    dtype="bfloat16", batch=2, heads=8, kv_heads=8, head_qk=64, head_v=64, seq_q=512, seq_kv=512
)
_CAUSAL = {"mask_type": "causal", "window": (-1, 0)}
_LENGTHS = {"mask_type": "padding", "padding": "cu_seqlens"}
_THD = {**_LENGTHS, "q_format": "thd", "kv_format": "thd", "tokens_q": 900, "tokens_kv": 900}
_BIAS = {"bias_type": "post_scale_bias", "bias_shape": (1, 8, 512, 512), "bias_dtype": "bfloat16"}
_IDENTITY = ScoreFunction(Program((Step("score", "float32"),), captured=(), result=0), ())
_CALLS: dict[str, dict[str, Any]] = {
    "float16, bfloat16": {},
    "float32": {"dtype": "float32"},
    "float64": {"dtype": "float64"},
    "Head size 20": {"head_qk": 20, "head_v": 20},
    "Head size 128": {"head_qk": 128, "head_v": 128},
    "Head sizes 192 and 128": {"head_qk": 192, "head_v": 128},
    "Head size 256": {"head_qk": 256, "head_v": 256},
    "Head size 512": {"head_qk": 512, "head_v": 512},
    "Grouped heads": {"kv_heads": 2},
    "Causal": _CAUSAL,
    "Causal, bottom right": {**_CAUSAL, "bottom_right": True, "seq_q": 128},
    "Window": {"window": (64, 64)},
    "Padding by `cu_seqlens`": _LENGTHS,
    "Padding by mask": {"mask_type": "padding", "padding": "mask"},
    "Arbitrary mask": {"mask_type": "arbitrary"},
    "Block mask": {"mask_type": "arbitrary", "has_block_mask": True},
    "`thd`": _THD,
    "`thd` with a bias": {**_THD, **_BIAS},
    "Paged cache": {**_LENGTHS, "kv_format": "paged", "seq_q": 1},
    "Bias, with its gradient": _BIAS,
    "ALiBi": {"bias_type": "alibi"},
    "Softcap": {"softcap": 30.0},
    "Score function": {"score_function": _IDENTITY},
    "Softmax sink": {"has_sink": True},
    "One query": {"seq_q": 1},
    "Dropout of 0.1": {"dropout": 0.1},
    "Dropout of 0.125": {"dropout": 0.125},
    "Dropout of 0.125 with a bias": {"dropout": 0.125, **_BIAS},
    "Max logit": {"returns_max_logit": True},
    "Log-sum-exp": {"returns_lse": True},
    "Deterministic": {"deterministic": True},
    "Deterministic bias gradient": {"deterministic": True, **_BIAS},
    "`precise`": {"precise": True},
    "`batch_invariant`": {"batch_invariant": True},
}


def _cell(backend: str, device: Device, changes: dict[str, Any]) -> str:
    inference = replace(_PLAIN, **changes)
    training = replace(inference, needs_grad=True, needs_bias_grad=inference.has_bias_tensor)
    if not all_refusals(BACKENDS[backend], training, device):
        return "yes"
    return "–" if all_refusals(BACKENDS[backend], inference, device) else "forward"


def _columns() -> list[list[str]]:
    """Devices on which a backend answers alike share a column, unless it refuses everything."""
    columns = [["Call", *_CALLS]]
    for backend in sorted(BACKENDS):
        alike: dict[tuple[str, ...], list[str]] = {}
        for name in _DEVICES:
            cells = (_cell(backend, made_up_device(name), call) for call in _CALLS.values())
            alike.setdefault(tuple(cells), []).append(name.replace("cpu", "CPU"))
        for answers, names in alike.items():
            where = "anywhere" if len(alike) == 1 else ", ".join(names)
            if set(answers) != {"–"}:
                columns.append([f"{backend}: {where}", *answers])
    return columns


def updated_page() -> str:
    heading, *rows = zip(*_columns(), strict=True)
    lines = [heading, ["---"] * len(heading), *rows]
    page, count = _TABLE.subn(
        "".join(f"| {' | '.join(line)} |\n" for line in lines), PAGE.read_text()
    )
    if count != 1:
        raise SystemExit(f"{PAGE} should hold one table that starts with '| Call |'")
    return page


if __name__ == "__main__":
    PAGE.write_text(updated_page())
