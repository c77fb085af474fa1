"""Finds what would make a backend accept a call, by trying changes against its rules."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from te_attn._core.capabilities import all_refusals
from te_attn._core.device import Device, made_up_device, parts_for
from te_attn._core.problem import Problem
from te_attn._core.rules import BACKENDS
from te_attn._core.selection.settings import SWITCHES, Settings


class _Remedy(NamedTuple):
    advice: str
    problem: dict[str, Any] = {}  # noqa: RUF012 - never changed
    device: dict[str, Any] = {}  # noqa: RUF012


def remedies(backend: str, problem: Problem, device: Device, settings: Settings) -> list[str]:
    """Mild changes that together unlock a backend; empty if it accepts, or none are known."""
    needed = _candidates(problem, device)
    if not _accepts(backend, problem, device, needed):
        return []
    for remedy in needed[::-1]:
        others = [other for other in needed if other is not remedy]
        if _accepts(backend, problem, device, others):
            needed = others
    is_off = backend in settings.disabled and backend != settings.forced
    return ([f"unset {SWITCHES[backend]}"] if is_off else []) + [each.advice for each in needed]


def _accepts(backend: str, problem: Problem, device: Device, changes: Iterable[_Remedy]) -> bool:
    for change in changes:
        problem, device = replace(problem, **change.problem), replace(device, **change.device)
    return not all_refusals(BACKENDS[backend], problem, device)


def _candidates(problem: Problem, device: Device) -> list[_Remedy]:
    """The mildest first. Where two change the same field, the later one wins."""

    def heads(largest: float) -> dict[str, Any]:
        sizes = {"head_qk": problem.head_qk, "head_v": problem.head_v}
        return {name: min(size + -size % 8, largest) for name, size in sizes.items()}

    dense = {"q_format": "bshd", "kv_format": "bshd", "tokens_q": 0, "tokens_kv": 0}
    unbiased = {"bias_type": "no_bias", "bias_shape": (), "needs_bias_grad": False}
    return [
        _Remedy("reinstall te_attn on this machine", device={"built": parts_for(device.arch)}),
        _Remedy("use a torch with cuDNN 9.19 or later", device={"cudnn_version": 91900}),
        _Remedy("use bfloat16 or float16", {"dtype": "bfloat16"}),
        _Remedy("pad the head size to a multiple of 8", heads(float("inf"))),
        _Remedy("allow a nondeterministic backward", {"deterministic": False}),
        _Remedy("do without the max logit", {"returns_max_logit": False}),
        _Remedy("use a padded bshd batch", dense),
        _Remedy("split the batch", {"batch": 1}),
        _Remedy("use head sizes up to 512", heads(512)),
        _Remedy("use head sizes up to 256", heads(256)),
        _Remedy("use head sizes up to 128", heads(128)),
        _Remedy("do without dropout", {"dropout": 0.0}),
        _Remedy("do without the softmax sink", {"has_sink": False}),
        _Remedy("do without the bias", unbiased),
        _Remedy("use a GPU of sm80 or later", device=vars(made_up_device("sm80"))),
        _Remedy("use an sm90 GPU", device=vars(made_up_device("sm90"))),
        _Remedy("run without gradients", {"needs_grad": False, "needs_bias_grad": False}),
    ]
