"""The way from every front end to the primitives."""

from __future__ import annotations

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from te_attn._core.rules.flash_plan import read_switches
from te_attn._core.selection import settings
from te_attn.jax import _segments
from te_attn.jax._call import Arrays, Call, Ring, batch_shape
from te_attn.jax._dropout import draw_seeds
from te_attn.jax._internals import varying_axes
from te_attn.jax._primitives import forward
from te_attn.jax._sharding import mesh_of, run_on_mesh

# A function that was traced under one `use_backend` must be traced again under another.
settings.followers.append(jax.make_user_context())


def attend(arrays: Arrays, call: Call, dropout_rng: Array | None = None) -> Arrays:
    """`out`, `lse` and, for the max logit, `row_max`. The arrays have been checked."""
    asked = settings.read_settings(settings.override.get() or call.options.backend)
    options = call.options._replace(
        precise=call.options.precise or asked.precise,
        batch_invariant=asked.batch_invariant,
        deterministic=asked.deterministic,
    )
    if call.ring and (options.precise or options.batch_invariant):
        name = "precise" if options.precise else "batch-invariant"
        raise ValueError(f"ring attention rounds each block's results, so it cannot be {name}")
    call = call._replace(options=options, settings=asked, switches=read_switches())
    return _attend(arrays, dropout_rng, call)


def ring_over(axis: object, is_balanced: bool, arrays: Arrays, call: Call) -> Ring | None:
    """The ring along an axis of the mesh, if there is more than one device on it."""
    mesh = mesh_of(arrays)
    if not isinstance(axis, str) or axis not in mesh.axis_names:
        known = f"one of {mesh.axis_names}" if mesh.axis_names else "a mesh: see jax.set_mesh"
        raise ValueError(f"context_parallel_axis is {axis!r}; expected {known}")
    ring = Ring(axis, mesh.shape[axis], is_balanced, is_manual=axis in mesh.manual_axes)
    chunks = (1 + is_balanced) * (1 if ring.is_manual else ring.size)
    for name, matrix in (("query", arrays["q"]), ("key", arrays["k"])):
        if (rows := matrix.shape[-3]) % chunks:
            raise ValueError(f"{name} has {rows} tokens; this ring needs a multiple of {chunks}")
    corners_differ = "q_lengths" in arrays or "q_ids" in arrays or rows != arrays["q"].shape[-3]
    unsupported = {
        "a bias": "bias" in arrays,
        "a mask": "mask" in arrays,
        "segment ids without max_segments": "q_ids" in arrays and not call.max_segments,
        "a diagonal at the bottom right": call.options.bottom_right and corners_differ,
    }
    if used := [name for name, is_used in unsupported.items() if is_used]:
        raise ValueError(f"ring attention does not take {' or '.join(used)}")
    return ring if ring.size > 1 else None


@partial(jax.jit, static_argnames="call")
def _attend(arrays: Arrays, dropout_rng: Array | None, call: Call) -> Arrays:
    if call.options.dropout and dropout_rng is not None:
        arrays = arrays | {"seed": _seeds(dropout_rng, arrays, call)}
    return run_on_mesh(_attend_on_shard, arrays, call, _returned(call))


def _returned(call: Call) -> list[str]:
    return ["out", "lse"] + ["row_max"] * call.options.return_max_logit


def _seeds(rng: Array, arrays: Arrays, call: Call) -> Array:
    batch, heads = batch_shape("q", arrays["q"]), arrays["q"].shape[-2]
    if call.shares_dropout:
        return draw_seeds(rng, (1,) * len(batch), 1, 1)
    return draw_seeds(rng, batch, heads, _segments.packed_count(arrays, call) or 1)


def _attend_on_shard(arrays: Arrays, call: Call) -> Arrays:
    arrays, is_valid = _segments.resolve(arrays, call)
    results = forward(_vary_alike(arrays, call.ring), call)
    if is_valid is not None:  # values cannot raise, and a wrong result must not look right
        results["out"] *= jnp.where(is_valid, 1, jnp.nan)[..., None, None, None]
    return {name: results[name] for name in _returned(call)}


def _vary_alike(arrays: Arrays, ring: Ring | None) -> Arrays:
    """Inside shard_map. The cast's transpose sums the gradient of an operand that shards share."""
    axes = frozenset().union(*map(varying_axes, arrays.values()))
    if ring and ring.is_manual:
        axes |= {ring.axis}
    missing = {name: tuple(sorted(axes - varying_axes(x))) for name, x in arrays.items()}
    return {
        n: lax.pcast(x, missing[n], to="varying") if missing[n] else x for n, x in arrays.items()
    }
