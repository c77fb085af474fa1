"""The backends' launches. Their rules are in te_attn/_rules."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from te_attn._backends import flash
from te_attn._backends.base import LaunchOnViews
from te_attn._backends.fused import FusedBackend
from te_attn._backends.unfused import UnfusedBackend
from te_attn._options import Options
from te_attn._problem import Problem

# Each gives an object with the `forward` and `backward` of `LaunchOnViews`.
PLANNERS: dict[str, Callable[[Problem, Options, torch.device], Any]] = {
    "flash": flash.plan_launch,
    "fused": partial(LaunchOnViews, FusedBackend()),
    "unfused": partial(LaunchOnViews, UnfusedBackend(), always_takes_residual=True),
}
