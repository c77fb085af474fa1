"""Turns what a caller says of its sequences into lengths and starts, or into a mask."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array, lax

from te_attn.jax._call import Arrays, Call
from te_attn.jax._ring import from_balanced_order

_SIDES = {"q": "q", "kv": "k"}


def resolve(arrays: Arrays, call: Call) -> tuple[Arrays, Array | None]:
    """The arrays without ids, and which batch entries have the segments that were promised.

    Afterwards both sides have lengths or neither has, and an entry's sequences are in order.
    """
    arrays, is_valid = dict(arrays), None
    shards = call.ring.size if call.ring and call.ring.is_manual else 1
    rows = {side: arrays[matrix].shape[-3] * shards for side, matrix in _SIDES.items()}
    if given := [arrays[f"{side}_lengths"] for side in _SIDES if f"{side}_lengths" in arrays]:
        for side in _SIDES:
            arrays.setdefault(f"{side}_lengths", jnp.full_like(given[0], rows[side]))
    if "q_starts" in arrays:
        is_valid = _put_in_order(arrays, "q", rows["q"]) & _put_in_order(arrays, "kv", rows["kv"])
    elif "q_ids" in arrays:
        is_packed = packed_count(arrays, call)
        q_ids, kv_ids = arrays.pop("q_ids"), arrays.pop("kv_ids")
        if is_packed:
            is_valid = _pack(arrays, _whole(q_ids, call), _whole(kv_ids, call), call)
        else:
            is_hidden = q_ids[..., None, :, None] != kv_ids[..., None, None, :]
            arrays["mask"] = is_hidden | arrays["mask"] if "mask" in arrays else is_hidden
    return arrays, is_valid


def packed_count(arrays: Arrays, call: Call) -> int:
    """How many sequences each batch entry is packed as; 0 if it is one, perhaps with a mask."""
    if "q_starts" in arrays:
        return arrays["q_starts"].shape[-1]
    # The kernels would index a bias or a mask from the start of each sequence.
    return call.max_segments if "q_ids" in arrays and not {"bias", "mask"} & arrays.keys() else 0


def _put_in_order(arrays: Arrays, side: str, rows: int) -> Array:
    """Moves each unused sequence up to the next, and says where the others fit one after another.

    An unused one has no length, or a negative start.
    """
    starts, lengths = arrays[f"{side}_starts"], arrays[f"{side}_lengths"]
    is_used = (starts >= 0) & (lengths > 0)
    ordered = jnp.where(is_used, jnp.minimum(starts, rows), rows)
    ordered = lax.cummin(ordered, starts.ndim - 1, reverse=True)
    ends = jnp.concatenate([ordered[..., 1:], jnp.full_like(ordered[..., :1], rows)], axis=-1)
    arrays[f"{side}_starts"] = ordered
    arrays[f"{side}_lengths"] = jnp.clip(lengths, 0, ends - ordered)
    return (~is_used | (lengths <= ends - starts)).all(-1)


def _whole(ids: Array, call: Call) -> Array:
    """The ids of all of a ring's tokens, in their natural order."""
    ring = call.ring
    if ring and ring.is_manual:
        ids = lax.all_gather(ids, ring.axis, axis=ids.ndim - 1, tiled=True)
    return from_balanced_order(ids, ring.size, -1) if ring and ring.is_balanced else ids


def _pack(arrays: Arrays, q_ids: Array, kv_ids: Array, call: Call) -> Array:
    """Sets lengths and starts from the runs of equal ids, and says where those are the segments."""
    labels, are_valid = [], []
    for side, ids in zip(_SIDES, (q_ids, kv_ids), strict=True):
        starts, lengths, label, is_valid = _find_runs(ids, call)
        if (limits := arrays.get(f"{side}_lengths")) is not None:
            lengths = jnp.clip(jnp.maximum(limits, 0) - starts, 0, lengths)
        arrays[f"{side}_starts"], arrays[f"{side}_lengths"] = starts, lengths
        labels.append(label)
        are_valid.append(is_valid)
    are_paired = (labels[0] == labels[1]) | (labels[0] == 0) | (labels[1] == 0)  # 0 if unused
    return are_valid[0] & are_valid[1] & are_paired.all(-1)


def _find_runs(ids: Array, call: Call) -> tuple[Array, Array, Array, Array]:
    """Each run's start, length and id; and whether all runs were found, each with its own id."""
    most, rows = call.max_segments, ids.shape[-1]
    index = lax.broadcasted_iota(jnp.int32, ids.shape, ids.ndim - 1)
    is_real = (ids != 0) | (not call.zero_id_is_padding)
    opens = is_real & ((index == 0) | (ids != jnp.roll(ids, 1, -1)))
    closes = is_real & ((index == rows - 1) | (ids != jnp.roll(ids, -1, -1)))

    def first_marked(marks: Array) -> Array:
        places = jnp.where(marks, index, rows)
        padding = [(0, 0)] * (ids.ndim - 1) + [(0, max(most - rows, 0))]
        return jnp.sort(jnp.pad(places, padding, constant_values=rows))[..., :most]

    starts = first_marked(opens)
    is_used = starts < rows
    lengths = jnp.where(is_used, first_marked(closes) + 1 - starts, 0)
    labels = jnp.take_along_axis(ids, starts, -1, mode="fill", fill_value=0) if rows else starts
    unused, ordered = lax.sort((~is_used, labels), num_keys=2)
    repeats = (ordered[..., 1:] == ordered[..., :-1]) & ~unused[..., 1:]
    return starts, lengths, labels, (opens.sum(-1) <= most) & ~repeats.any(-1)
