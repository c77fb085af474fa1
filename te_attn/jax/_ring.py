"""Ring attention: each device keeps its queries, while the keys go round an axis of the mesh."""

from __future__ import annotations

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from te_attn.jax import _arguments
from te_attn.jax._call import AXES, Arrays, Pass, Ring, result_type, statistics_dtype

RunBlock = Callable[[Pass, Arrays], Arrays]


def to_balanced_order(array: ArrayLike, devices: int, axis: int = 1) -> Array:
    """Reorders a sequence so that, split among `devices`, each has as much causal work.

    Of 2 * devices equal chunks, device r gets the r-th from the start and the r-th from the end.
    """
    return _take_chunks(array, _balanced_chunks(devices), axis)


def from_balanced_order(array: ArrayLike, devices: int, axis: int = 1) -> Array:
    """Undoes `to_balanced_order`."""
    order = _balanced_chunks(devices)
    return _take_chunks(array, [order.index(chunk) for chunk in range(len(order))], axis)


def _balanced_chunks(devices: int) -> list[int]:
    devices = _arguments.integer("devices", devices, 1)
    return [chunk for rank in range(devices) for chunk in (rank, 2 * devices - 1 - rank)]


def _take_chunks(array: ArrayLike, order: list[int], axis: int) -> Array:
    array = jnp.asarray(array)
    if array.shape[axis] % len(order):
        size = array.shape[axis]
        raise ValueError(f"axis {axis} has {size} tokens; expected a multiple of {len(order)}")
    chunks = jnp.split(array, len(order), axis)
    return jnp.concatenate([chunks[index] for index in order], axis)


def run(step: Pass, ring: Ring, run_block: RunBlock, arrays: Arrays) -> Arrays:
    """One device's part of a pass. `run_block` runs it on a chunk of queries and one of keys."""
    rank = lax.axis_index(ring.axis)
    queries = _split(arrays, "q", ring)
    keys = _split({"k": arrays["k"], "v": arrays["v"]}, "k", ring)
    for index, chunk in enumerate(queries):
        chunk |= _locate(arrays, "q", ring, rank, index)
    staying: list[Arrays] = [{} for _ in queries]  # the results so far
    travelling: list[Arrays] = [{} for _ in keys]  # dk and dv go round with their keys

    turns = _count_turns(step, ring, arrays)
    for turn in range(turns):
        upcoming = _send(keys, ring, 1) if turn + 1 < turns else []
        for i, j in _visible_pairs(step, arrays, len(queries)):
            block = queries[i] | keys[j] | _locate(arrays, "kv", ring, (rank - turn) % ring.size, j)
            if "sink" in arrays and turn == j == 0:  # each row counts it once
                block["sink"] = arrays["sink"]
            block |= {name: arrays[name] for name in ("slopes", "seed") if name in arrays}
            wanted = tuple(name for name in step.results if name != "dsink" or "sink" in block)
            results = _widened(run_block(step._replace(results=wanted), block))
            if step.is_backward:
                travelling[j] = _add(travelling[j], {n: results.pop(n) for n in ("dk", "dv")})
            staying[i] = (_add if step.is_backward else _merge)(staying[i], results)
        travelling = _send(travelling, ring, 1 if upcoming else -turn)
        # Or XLA might receive every device's keys before it uses any.
        keys, staying = lax.optimization_barrier((upcoming, staying))

    results = _join(staying) | _join(travelling)
    if "lse" in results:
        results["lse_residual"] = jnp.zeros_like(results["lse"])
    return {name: results[name].astype(result_type(name, arrays)[1]) for name in step.results}


def _rows_axis(name: str, letter: str) -> int:
    return AXES[name].index(letter) - len(AXES[name])


def _split(arrays: Arrays, letter: str, ring: Ring) -> list[Arrays]:
    """Those arrays that run over the queries or the keys, in this device's one or two chunks."""
    count = 1 + ring.is_balanced
    names = [name for name in arrays if letter in AXES[name]]
    pieces = [jnp.split(arrays[name], count, _rows_axis(name, letter)) for name in names]
    return [dict(zip(names, chunk, strict=True)) for chunk in zip(*pieces, strict=True)]


def _join(chunks: list[Arrays]) -> Arrays:
    def joined(name: str) -> Array:
        pieces = [chunk[name] for chunk in chunks]
        if name == "dsink":
            return sum(pieces[1:], pieces[0])
        return jnp.concatenate(pieces, _rows_axis(name, "q" if "q" in AXES[name] else "k"))

    return {name: joined(name) for name in chunks[0]}


def _locate(arrays: Arrays, side: str, ring: Ring, rank: Array, index: int) -> Arrays:
    """The part of each sequence that lies in a device's chunk, and its position in the whole."""
    *batch, rows, _, _ = arrays["q" if side == "q" else "k"].shape
    rows //= 1 + ring.is_balanced
    first = rows * (2 * ring.size - 1 - rank if index else rank)
    starts = arrays.get(f"{side}_starts", jnp.zeros((*batch, 1), jnp.int32))
    found = {"offsets": jnp.maximum(first - starts, 0)}
    if f"{side}_lengths" in arrays:
        begin = jnp.clip(starts - first, 0, rows)
        lengths = jnp.maximum(arrays[f"{side}_lengths"], 0)
        found["lengths"] = jnp.clip(starts - first + lengths, 0, rows) - begin
        if f"{side}_starts" in arrays:
            found["starts"] = begin
    return {f"{side}_{name}": array for name, array in found.items()}


def _sees_only_earlier_rows(step: Pass, arrays: Arrays) -> bool:
    is_aligned = "q_starts" not in arrays and arrays["q"].shape[-3] == arrays["k"].shape[-3]
    return is_aligned and step.call.options.window[1] == 0


def _count_turns(step: Pass, ring: Ring, arrays: Arrays) -> int:
    """A causal window reaches only the devices just before this one."""
    left, rows = step.call.options.window[0], max(arrays["k"].shape[-3], 1)
    if left < 0 or ring.is_balanced or not _sees_only_earlier_rows(step, arrays):
        return ring.size
    return min(ring.size, 1 + -(-left // rows))


def _visible_pairs(step: Pass, arrays: Arrays, chunks: int) -> list[tuple[int, int]]:
    """Every device's first chunk lies before every device's second."""
    is_causal = _sees_only_earlier_rows(step, arrays)
    return [(i, j) for i in range(chunks) for j in range(i + 1 if is_causal else chunks)]


def _send(chunks: list[Arrays], ring: Ring, distance: int) -> list[Arrays]:
    pairs = [(rank, (rank + distance) % ring.size) for rank in range(ring.size)]
    return lax.ppermute(chunks, ring.axis, pairs) if distance else chunks


def _widened(results: Arrays) -> Arrays:
    return {name: x.astype(statistics_dtype(x.dtype)) for name, x in results.items()}


def _add(sums: Arrays, terms: Arrays) -> Arrays:
    return sums | {name: sums[name] + x if name in sums else x for name, x in terms.items()}


def _merge(earlier: Arrays, later: Arrays) -> Arrays:
    """The results for two sets of keys, as those for both."""
    if not earlier:
        return later
    # The weights come from the difference, so they add up to 1 however lse is rounded.
    top = jnp.maximum(earlier["lse"], later["lse"])
    top = jnp.where(top == -jnp.inf, 0, top)
    first, second = (jnp.exp(each["lse"] - top) for each in (earlier, later))
    share = (second / jnp.maximum(first + second, 1)).mT[..., None]
    merged = {
        "out": earlier["out"] + share * (later["out"] - earlier["out"]),
        "lse": top + jnp.log(first + second),
    }
    if "row_max" in later:
        merged["row_max"] = jnp.maximum(earlier["row_max"], later["row_max"])
    return merged
