"""A call as the layers hand it on: arrays by name, and the rest as hashable data.

Every array starts with the same number of batch axes, one or more, and `vmap` adds to them.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from te_attn._core.options import Options
from te_attn._core.rules.flash_plan import Switches
from te_attn._core.selection.settings import Settings

Arrays = dict[str, Array]

# The axes after the batch: q queries, k keys, h query heads, g key heads, and . any other.
_DIFFERENTIABLE_AXES = {
    "q": "qh.",
    "k": "kg.",
    "v": "kg.",
    "bias": "hqk",
    "sink": "h",
    "out": "qh.",
    "lse": "hq",
}
AXES = {
    **_DIFFERENTIABLE_AXES,
    **{f"d{name}": axes for name, axes in _DIFFERENTIABLE_AXES.items()},  # gradient or tangent
    "out_residual": "qh.",  # what rounding the output lost, for a precise backward
    "lse_residual": "hq",
    "row_max": "hq",
    "mask": "hqk",  # True hides
    "slopes": "h",
    "seed": "h.",  # two words for each head of each batch entry
    "q_ids": "q",
    "kv_ids": "k",
    # One value for each sequence of a batch entry. With no starts there is one sequence, at row 0.
    **{f"{side}_{name}": "." for side in ("q", "kv") for name in ("lengths", "starts", "offsets")},
}
# These may have size 1 on any axis of the batch, the heads or the rows.
BROADCAST = frozenset({"bias", "mask", "sink", "slopes", "seed"})


class Ring(NamedTuple):
    axis: str  # of the mesh
    size: int
    is_balanced: bool  # device r holds chunks r and 2 * size - 1 - r
    is_manual: bool  # the arrays are one device's shards already, as inside shard_map


class Call(NamedTuple):
    """Everything about a call but its arrays."""

    options: Options
    shares_dropout: bool = False  # one pattern serves all sequences and heads
    max_segments: int = 0  # of one batch entry; 0 turns segment ids into a mask
    zero_id_is_padding: bool = False
    ring: Ring | None = None
    checkpoint_name: str = "context"
    # The environment at the time of tracing.
    settings: Settings = Settings()
    switches: Switches = Switches()


class Pass(NamedTuple):
    """One forward, backward or product with tangents. It is the primitives' only parameter."""

    call: Call
    inputs: tuple[str, ...]
    results: tuple[str, ...]
    varied: frozenset[str]  # the operands that are being differentiated

    @property
    def is_backward(self) -> bool:
        return "dq" in self.results

    def name_inputs(self, values: Any) -> Any:
        return dict(zip(self.inputs, values, strict=True))

    def list_results(self, results: Arrays) -> list[Array]:
        return [results[name] for name in self.results]


def batch_shape(name: str, array: Any) -> tuple[int, ...]:
    return array.shape[: -len(AXES[name])]


def statistics_dtype(dtype: Any) -> Any:
    return jnp.dtype(jnp.float64 if dtype == jnp.float64 else jnp.float32)


def result_type(name: str, arrays: Mapping[str, Any]) -> tuple[tuple[int, ...], Any]:
    """The shape and dtype of a pass's result, whichever backend computes it."""
    q = arrays["q"]
    *batch, rows, heads, _ = q.shape
    if AXES[name] == "hq":
        return (*batch, heads, rows), statistics_dtype(q.dtype)
    if "out" in name:
        return (*batch, rows, heads, arrays["v"].shape[-1]), q.dtype
    operand = arrays[name.removeprefix("d")]
    return operand.shape, operand.dtype
