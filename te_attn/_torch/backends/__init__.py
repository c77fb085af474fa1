"""The backends' launches. Their rules are in te_attn/_core/rules."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from te_attn._core.options import Options
from te_attn._core.problem import Problem
from te_attn._torch.backends import flash
from te_attn._torch.backends.base import LaunchOnViews
from te_attn._torch.backends.fused.backend import FusedBackend
from te_attn._torch.backends.unfused import UnfusedBackend

# Each gives an object with the `forward` and `backward` of `LaunchOnViews`.
PLANNERS: dict[str, Callable[[Problem, Options, torch.device], Any]] = {
    "flash": flash.plan_launch,
    "fused": partial(LaunchOnViews, FusedBackend()),
    "unfused": partial(LaunchOnViews, UnfusedBackend(), always_takes_residual=True),
}
