"""`dot_product_attention`, with the signature of `jax.nn`'s."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from te_attn._core.options import Options
from te_attn._core.selection.settings import backend_name
from te_attn.jax import _arguments as check
from te_attn.jax._attend import attend, ring_over
from te_attn.jax._call import Arrays, Call, statistics_dtype

_JAX_IMPLEMENTATIONS = {"xla": "unfused", "cudnn": "fused"}


def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int | None, int | None] | None = None,
    implementation: str | None = None,
    return_residual: bool = False,
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    max_segments: int | None = None,
    dropout_rate: float = 0.0,
    dropout_rng: Array | None = None,
    softcap: float | None = None,
    sinks: ArrayLike | None = None,
    alibi_slopes: ArrayLike | None = None,
    precise: bool = False,
    context_parallel_axis: str | None = None,
    context_parallel_load_balanced: bool = False,
) -> Any:
    """Attention as `jax.nn.dot_product_attention` computes it, on a backend chosen for the call.

    Args:
        query: [B, T, N, H], or [T, N, H].
        key, value: [B, S, K, H], where K divides N. The value's head size may differ.
        bias: added to the scaled scores. It broadcasts to [B, N, T, S].
        mask: bool, and True keeps. It broadcasts as the bias does.
        scale: None is 1 / sqrt(H).
        is_causal: aligned at the top left, as windows are.
        query_seq_lengths, key_value_seq_lengths: [B]. Later tokens are padding.
        local_window_size: inclusive bounds (left, right), or one for both. None is no bound.
        implementation: "flash", "fused" or "unfused"; None chooses.
        return_residual: also return the log-sum-exp, [B, T, N], which has no gradient.
        segment_ids: [B, T], or that and the keys' [B, S]. A query sees only keys with its own id.
        max_segments: promises that each id is one run of tokens, and that a row has at most this
            many. Memory then stays linear in T. A row that breaks the promise gives NaN.
        dropout_rate, dropout_rng: drops probabilities, alike on every backend and sharding.
        softcap: limits each scaled product to softcap * tanh(product / softcap).
        sinks: [N]. One more score in each row's softmax, which has no value.
        alibi_slopes: [N] or [B, N]. Subtracts slope * |i - j| from each score.
        precise: more exact gradients for 16-bit inputs.
        context_parallel_axis: the axis of the mesh along which the tokens are sharded.
        context_parallel_load_balanced: whether they are in `to_balanced_order`.

    Returns:
        The output, shaped as the query. A query that sees no key gives zeros.
    """
    given = {"query": query, "key": key, "value": value}
    matrices = [check.array(name, each, "floating-point") for name, each in given.items()]
    for name, each in zip(given, matrices, strict=True):
        if each.ndim not in (3, 4):
            raise ValueError(f"{name} has shape {each.shape}; expected [B, T, N, H] or [T, N, H]")
    arrays = check.matrices(*(each[None] if each.ndim == 3 else each for each in matrices))
    arrays |= _visibility(arrays, mask, query_seq_lengths, key_value_seq_lengths)
    arrays |= _score_changes(arrays, bias, sinks, alibi_slopes)
    if segment_ids is not None:
        arrays |= _segment_ids(arrays, segment_ids, max_segments)
    elif max_segments is not None:
        raise ValueError("max_segments is given, and segment_ids is None; expected both")

    bounds = local_window_size
    if not isinstance(bounds, (tuple, list)):
        bounds = (bounds, bounds)
    if isinstance(implementation, str):
        implementation = _JAX_IMPLEMENTATIONS.get(implementation, implementation)
    bias_type = "no_bias" if alibi_slopes is None else "alibi"
    options = Options(
        window=check.window("local_window_size", bounds, check.flag("is_causal", is_causal)),
        scale=check.scale("scale", scale, arrays),
        softcap=0.0 if softcap is None else check.real("softcap", softcap, 0),
        bias_type=bias_type if bias is None else "post_scale_bias",
        dropout=check.dropout("dropout_rate", dropout_rate, dropout_rng),
        precise=check.flag("precise", precise),
        backend=backend_name("implementation", implementation),
    )
    most = 0 if max_segments is None else check.integer("max_segments", max_segments, 1)
    call = Call(options, max_segments=most)
    is_balanced = check.flag("context_parallel_load_balanced", context_parallel_load_balanced)
    if context_parallel_axis is not None:
        call = call._replace(ring=ring_over(context_parallel_axis, is_balanced, arrays, call))
    elif is_balanced:
        raise ValueError("context_parallel_load_balanced needs a context_parallel_axis")

    results = attend(arrays, call, dropout_rng)
    returned = [results["out"]]
    if check.flag("return_residual", return_residual):
        returned.append(lax.stop_gradient(results["lse"]).mT.astype(returned[0].dtype))
    returned = [each[0] if matrices[0].ndim == 3 else each for each in returned]
    return tuple(returned) if return_residual else returned[0]


def _visibility(arrays: Arrays, mask: Any, q_lengths: Any, kv_lengths: Any) -> Arrays:
    found, batch = {}, arrays["q"].shape[0]
    if mask is not None:
        found["mask"] = ~check.per_score("mask", check.array("mask", mask, "bool"), arrays)
    shapes = [(batch,), ()] if batch == 1 else [(batch,)]
    for side, name, given in (("q", "query", q_lengths), ("kv", "key_value", kv_lengths)):
        if given is not None:
            lengths = check.lengths(f"{name}_seq_lengths", given, *shapes)
            found[f"{side}_lengths"] = lengths.reshape(batch, 1)
    return found


def _score_changes(arrays: Arrays, bias: Any, sinks: Any, slopes: Any) -> Arrays:
    found = {}
    batch, _, heads, _ = arrays["q"].shape
    if bias is not None:
        found["bias"] = check.bias(bias, arrays)
    if sinks is not None:
        sinks = check.shaped("sinks", check.array("sinks", sinks, "floating-point"), (heads,))
        found["sink"] = sinks[None].astype(statistics_dtype(arrays["q"].dtype))
    if slopes is not None:
        if bias is not None:
            raise ValueError("bias and alibi_slopes are both given; expected one, or their sum")
        slopes = check.array("alibi_slopes", slopes, "floating-point")
        slopes = check.shaped("alibi_slopes", slopes, (heads,), (1, heads), (batch, heads))
        found["slopes"] = jnp.atleast_2d(slopes).astype(jnp.float32)
    return found


def _segment_ids(arrays: Arrays, given: Any, max_segments: Any) -> Arrays:
    is_pair = isinstance(given, tuple)
    if is_pair and (len(given) != 2 or max_segments is not None):
        raise ValueError(
            "segment_ids is a tuple; expected the queries' and the keys' ids, and no max_segments"
        )
    found = {}
    pair = given if is_pair else (given, given)
    for side, matrix, ids in zip(("q", "kv"), ("q", "k"), pair, strict=True):
        ids = jnp.atleast_2d(check.array("segment_ids", ids, "integer"))
        found[f"{side}_ids"] = check.shaped("segment_ids", ids, arrays[matrix].shape[:2])
    return found
