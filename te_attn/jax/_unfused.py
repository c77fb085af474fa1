"""The unfused backend in jnp. It holds every score, and runs on any platform."""

from __future__ import annotations

from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from te_attn.jax import _dropout
from te_attn.jax._call import Arrays, Call, Pass, statistics_dtype


def run(step: Pass, arrays: Arrays) -> Arrays:
    attention = _Attention(step.call, arrays)
    return attention.backward() if step.is_backward else attention.forward()


def weights(call: Call, arrays: Arrays) -> Array:
    """The probabilities before dropout, [*batch, heads, queries, keys]."""
    return _Attention(call, arrays).softmax()[0].astype(arrays["q"].dtype)


class _Rows(NamedTuple):
    """Each is [*batch, rows]."""

    is_real: Array
    sequence: Array  # among those of its batch entry
    position: Array  # in that sequence
    length: Array  # of that sequence


def _locate_rows(arrays: Arrays, side: str, matrix: Array) -> _Rows:
    rows = matrix.shape[-3]
    zero = jnp.zeros((1,) * (matrix.ndim - 2), jnp.int32)
    starts, offsets = (arrays.get(f"{side}_{name}", zero) for name in ("starts", "offsets"))
    lengths = jnp.clip(arrays.get(f"{side}_lengths", zero + rows), 0, rows)
    index = lax.broadcasted_iota(jnp.int32, (*zero.shape[1:], rows, 1), zero.ndim - 1)
    is_inside = (starts[..., None, :] <= index) & (index < (starts + lengths)[..., None, :])

    def of_own_sequence(values: Array) -> Array:
        return jnp.where(is_inside, values[..., None, :], 0).sum(-1, dtype=jnp.int32)

    sequence = of_own_sequence(lax.broadcasted_iota(jnp.int32, lengths.shape, zero.ndim - 1))
    position = index[..., 0] + of_own_sequence(offsets - starts)
    return _Rows(is_inside.any(-1), sequence, position, of_own_sequence(lengths))


def _by_query(values: Array) -> Array:
    return values[..., None, :, None]


def _by_key(values: Array) -> Array:
    return values[..., None, None, :]


def _finite(maxima: Array) -> Array:
    """What to subtract from a row's scores. No derivative of an empty row may be NaN."""
    return jnp.where(maxima == -jnp.inf, 0, maxima)


def _split_rounding(out: Array, dtype: Any) -> Arrays:
    # XLA may skip a cast that is cast back, and the backward would then add the residual twice.
    kept = lax.reduce_precision(out, jnp.finfo(out.dtype).nexp, jnp.finfo(dtype).nmant)
    return {"out": kept.astype(dtype), "out_residual": lax.stop_gradient(out - kept).astype(dtype)}


class _Attention:
    """Scores are [*batch, heads, queries, keys], and a row's statistics keep the last axis."""

    def __init__(self, call: Call, arrays: Arrays) -> None:
        self.call, self.options, self.arrays = call, call.options, arrays
        self.dtype = arrays["q"].dtype
        self.wide = statistics_dtype(self.dtype)
        # Any accelerator's default precision holds a bfloat16 exactly, and rounds a probability.
        may_round = self.dtype == jnp.bfloat16 and not self.options.precise
        self.precision = None if may_round else lax.Precision.HIGHEST
        self.queries = queries = _locate_rows(arrays, "q", arrays["q"])
        self.keys = keys = _locate_rows(arrays, "kv", arrays["k"])

        self.distance = _by_key(keys.position) - _by_query(queries.position)
        if self.options.bottom_right:
            self.distance -= _by_key(keys.length) - _by_query(queries.length)
        visible = _by_query(queries.is_real) & _by_key(keys.is_real)
        visible &= _by_query(queries.sequence) == _by_key(keys.sequence)
        left, right = self.options.window
        if left >= 0:
            visible &= self.distance >= -left
        if right >= 0:
            visible &= self.distance <= right
        self.is_key_read = visible.any((-3, -2))  # the others may hold anything
        self.visible = visible & ~arrays["mask"] if "mask" in arrays else visible

    def forward(self) -> Arrays:
        probs, top, log_total, row_max = self.softmax()
        out = self._mix(self._dropped(probs), self.arrays["v"])
        lse = top + log_total
        residual = jnp.where(lse == -jnp.inf, 0, (_finite(top) - _finite(lse)) + log_total)
        statistics = {"lse": lse, "lse_residual": lax.stop_gradient(residual), "row_max": row_max}
        return _split_rounding(out, self.dtype) | {n: x[..., 0] for n, x in statistics.items()}

    def softmax(self) -> tuple[Array, Array, Array, Array]:
        """The probabilities, the two terms of the log-sum-exp, and the largest scores."""
        scores, sink = self._scores(self.arrays), self._sink()
        row_max = lax.stop_gradient(scores).max(-1, keepdims=True, initial=-jnp.inf)
        top = jnp.maximum(row_max, lax.stop_gradient(sink))
        terms = jnp.exp(scores - _finite(top))
        total = terms.sum(-1, keepdims=True) + jnp.exp(sink - _finite(top))
        total = jnp.where(top == -jnp.inf, 1, total)
        return terms / total, top, jnp.log(total), row_max

    def backward(self) -> Arrays:
        """`out` and `lse` may be those of a larger problem, of which these keys are a part."""
        arrays = self.arrays
        lse, residual = _finite(arrays["lse"])[..., None], arrays["lse_residual"][..., None]
        scored = {name: arrays[name] for name in ("q", "k", "bias") if name in arrays}
        scores, back_to_operands = jax.vjp(self._scores, scored)
        probs = jnp.exp(scores - lse - residual)

        dout = self._cleaned(arrays["dout"], self.queries.is_real)
        dweights, dv = jax.vjp(self._mix, self._dropped(probs), arrays["v"])[1](dout)
        out = sum(arrays[n].astype(self.wide) for n in ("out", "out_residual") if n in arrays)
        delta = (dout * out).sum(-1).mT[..., None]
        if "dlse" in arrays:
            delta -= jnp.where(_by_query(self.queries.is_real), arrays["dlse"][..., None], 0)
        (gradients,) = back_to_operands(probs * (self._dropped(dweights) - delta))
        gradients["v"] = dv
        if "sink" in arrays:
            shares = -(jnp.exp(self._sink() - lse - residual) * delta).sum((-2, -1))
            shared = [axis for axis, size in enumerate(arrays["sink"].shape) if size == 1]
            gradients["sink"] = shares.sum(shared, keepdims=True)
        return {f"d{name}": gradient for name, gradient in gradients.items()}

    def _scores(self, operands: Arrays) -> Array:
        options, scale = self.options, cast(float, self.options.scale)  # the front ends settle it
        q = self._cleaned(operands["q"], self.queries.is_real)
        k = self._for_each_query_head(operands["k"])
        scores = self._einsum("...qhd,...khd->...hqk", q, k) * scale
        if options.softcap:
            scores = options.softcap * jnp.tanh(scores / options.softcap)
        if "bias" in operands:
            bias = operands["bias"].astype(self.wide)
            scores += bias * scale if options.bias_type == "pre_scale_bias" else bias
        if "slopes" in self.arrays:
            slopes = self.arrays["slopes"][..., None, None].astype(self.wide)
            scores -= slopes * abs(self.distance).astype(self.wide)
        return jnp.where(self.visible, scores, -jnp.inf)

    def _sink(self) -> Array:
        if "sink" not in self.arrays:
            return jnp.array(-jnp.inf, self.wide)
        sink = self.arrays["sink"][..., None, None]
        return jnp.where(_by_query(self.queries.is_real), sink, -jnp.inf)

    def _dropped(self, values: Array) -> Array:
        if not (rate := self.options.dropout):
            return values
        low, high = (self.arrays["seed"][..., word, None, None] for word in (0, 1))
        if not self.call.shares_dropout:
            high += _by_query(self.queries.sequence).astype(jnp.uint32)
        positions = _by_query(self.queries.position), _by_key(self.keys.position)
        query, key = (each.astype(jnp.uint32) for each in positions)
        return jnp.where(_dropout.keeps(low, high, query, key, rate), values / (1 - rate), 0)

    def _mix(self, weights: Array, v: Array) -> Array:
        return self._einsum("...hqk,...khd->...qhd", weights, self._for_each_query_head(v))

    def _for_each_query_head(self, matrix: Array) -> Array:
        group = self.arrays["q"].shape[-2] // matrix.shape[-2]
        return jnp.repeat(self._cleaned(matrix, self.is_key_read), group, axis=-2)

    def _cleaned(self, matrix: Array, is_kept: Array) -> Array:
        return jnp.where(is_kept[..., None, None], matrix.astype(self.wide), 0)

    def _einsum(self, formula: str, left: Array, right: Array) -> Array:
        return jnp.einsum(formula, left, right, precision=self.precision)
