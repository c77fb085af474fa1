"""Checks that sequences divide among the ranks. All ranks hold the same lengths, and so agree."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

from te_attn._core.operands import Inputs, Rows
from te_attn._torch.internals import count_changes
from te_attn._torch.op.value_check import read_lengths


class LengthsMatch(NamedTuple):
    """What each sequence's queries and keys have in common."""

    stored_length: bool
    real_length: bool


_latest: tuple[Any, Any, LengthsMatch] = ((), None, LengthsMatch(False, False))


def check_lengths(inputs: Inputs, packed: bool, ranks: int) -> LengthsMatch:
    """Reading lengths waits for the GPU, so layers that are given the same tensors read once."""
    global _latest
    q_rows, kv_rows = inputs.q_rows, inputs.kv_rows
    if q_rows.padding is not None or kv_rows.padding is not None:
        match = _compare(inputs, packed, ranks)
        is_one_mask = q_rows.padding is kv_rows.padding
        return match._replace(real_length=match.real_length and is_one_mask)
    tensors = (q_rows.cu_seqlens, q_rows.starts, kv_rows.cu_seqlens, kv_rows.starts)
    if any(tensor is not None and (tensor.is_cpu or tensor.is_inference()) for tensor in tensors):
        return _compare(inputs, packed, ranks)
    versions = [
        None if tensor is None else (id(tensor), count_changes(tensor)) for tensor in tensors
    ]
    key, latest = (versions, inputs.q.shape[:2], inputs.k.shape[1], packed, ranks), _latest
    if latest[1] != key:  # the tensors are held so that no other can take their ids
        latest = _latest = (tensors, key, _compare(inputs, packed, ranks))
    return latest[2]


def _compare(inputs: Inputs, packed: bool, ranks: int) -> LengthsMatch:
    queries = _lengths("query_layer", "cu_seqlens_q", inputs.q, inputs.q_rows, packed, ranks)
    keys = _lengths("key_layer", "cu_seqlens_kv", inputs.k, inputs.kv_rows, packed, ranks)
    return LengthsMatch(queries[0] == keys[0], queries[1] == keys[1])


def _lengths(
    layer: str, name: str, tensor: Tensor, rows: Rows, packed: bool, ranks: int
) -> tuple[list[int], list[int]]:
    """The stored and the real length of each whole sequence."""
    batch, local = tensor.shape[:2]
    stored = [local * ranks] * batch
    real = stored if rows.cu_seqlens is None else read_lengths(name, rows.cu_seqlens)
    if packed:
        starts = name if rows.starts is None else f"{name}_padded"
        stored = real if rows.starts is None else read_lengths(starts, rows.starts)
        check_divides(starts, stored, ranks)
        if sum(stored) != local * ranks:
            raise ValueError(
                f"{starts} ends at {sum(stored)}; expected the {local * ranks} tokens of "
                f"{layer} on all {ranks} ranks, as lengths are those of whole sequences"
            )
    elif local % 2:
        raise ValueError(
            f"{layer} has {local} tokens on each of {ranks} ranks; expected an even number, "
            f"as a sequence is cut into {2 * ranks} equal chunks"
        )
    for length, room in zip(real, stored, strict=True):
        if length > room:
            raise ValueError(f"{name} holds a sequence of {length} tokens; expected at most {room}")
    return stored, real


def check_divides(name: str, lengths: list[int], ranks: int) -> None:
    for length in lengths:
        if length % (2 * ranks):
            raise ValueError(
                f"{name} holds a sequence of {length} tokens; expected a multiple of {2 * ranks}, "
                f"two chunks for each of {ranks} ranks. Pad it"
            )
