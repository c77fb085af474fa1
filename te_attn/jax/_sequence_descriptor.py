"""Transformer Engine's description of the sequences in a batch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import jax
from jax import Array

from te_attn.jax import _arguments as check
from te_attn.jax._call import Arrays

Pair = tuple[Array, Array]  # for the queries and for the keys


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SequenceDescriptor:
    """Where each batch entry's sequences lie. Make one with a `from_` method.

    Each takes one array for both the queries and the keys, or a pair.
    """

    seqlens: Pair | None = None
    seq_offsets: Pair | None = None
    segment_ids: Pair | None = None
    segment_pos: Pair | None = None

    @classmethod
    def from_seqlens(cls, seqlens: Array | Pair) -> SequenceDescriptor:
        """One sequence in each entry, with lengths [batch]."""
        return cls(seqlens=_pair(seqlens))

    @classmethod
    def from_seqlens_and_offsets(
        cls, seqlens: Array | Pair, seq_offsets: Array | Pair
    ) -> SequenceDescriptor:
        """For thd: lengths [batch, segments] and starts [batch, segments + 1], with -1 unused."""
        return cls(seqlens=_pair(seqlens), seq_offsets=_pair(seq_offsets))

    @classmethod
    def from_segment_ids_and_pos(
        cls, segment_ids: Array | Pair, segment_pos: Array | Pair | None = None
    ) -> SequenceDescriptor:
        """Ids [batch, tokens], where 0 is padding. A token's position is its place in its run."""
        positions = None if segment_pos is None else _pair(segment_pos)
        return cls(segment_ids=_pair(segment_ids), segment_pos=positions)


def _pair(value: Any) -> Any:
    if isinstance(value, tuple) and len(value) != 2:
        raise ValueError(
            f"the tuple holds {len(value)} arrays; expected the queries' and the keys'"
        )
    return value if isinstance(value, tuple) else (value, value)


def read_descriptor(descriptor: Any, arrays: Arrays, is_packed: bool) -> Arrays:
    """Ours, or Transformer Engine's own, which has empty arrays in place of None."""

    def given(name: str) -> Any:
        pair = getattr(descriptor, name)
        return pair if pair is not None and any(each.shape != (0,) for each in pair) else None

    ids, lengths, starts = map(given, ("segment_ids", "seqlens", "seq_offsets"))
    if ids is None and (lengths is None or (is_packed and starts is None)):
        expected = "lengths and offsets" if is_packed else "lengths"
        raise ValueError(
            f"sequence_descriptor lacks what this qkv_layout needs: {expected}, or ids"
        )
    found = {}
    for index, (side, matrix) in enumerate((("q", "q"), ("kv", "k"))):
        batch, rows = arrays[matrix].shape[:2]
        if ids is not None:
            own = check.array("segment_ids", ids[index], "integer")
            own = check.shaped("segment_ids", own, (batch, rows))
            if is_packed:
                found[f"{side}_ids"] = own
            else:
                found[f"{side}_lengths"] = (own != 0).sum(1, keepdims=True, dtype="int32")
        elif is_packed:
            count = lengths[0].shape[-1]
            found[f"{side}_lengths"] = check.lengths("seqlens", lengths[index], (batch, count))
            own = check.lengths("seq_offsets", starts[index], (batch, count + 1), (batch, count))
            found[f"{side}_starts"] = own[:, :count]
        else:
            own = check.lengths("seqlens", lengths[index], (batch,), (batch, 1))
            found[f"{side}_lengths"] = own.reshape(batch, 1)
    return found
