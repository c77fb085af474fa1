"""Turns transformers' mask functions into bands, padding and lengths instead of dense tensors."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from te_attn.integrations._band import CAUSAL, FULL, Band
from te_attn.integrations._deferred import Deferred
from te_attn.integrations._transformers_hooks import Positions, take_positions
from te_attn.integrations._transformers_packing import sequences_of_positions
from te_attn.integrations._transformers_pattern import Pattern

MaskFunction = Callable[..., Any]


def create_mask(**request: Any) -> Tensor | None:
    """The entry in transformers' mask interface.

    Model code sees the additive mask of `eager`, which is built only if that code reads it.
    """
    # A static cache advances its length in place.
    if isinstance(request.get("q_offset"), Tensor):
        request["q_offset"] = request["q_offset"].clone()
    positions = take_positions()
    pattern = _pattern(request, positions)
    if request.get("allow_is_bidirectional_skip") and _hides_nothing(pattern):
        return None
    sizes = request["batch_size"], request["q_length"], request["kv_length"]

    def build() -> Tensor:
        whole = request
        if positions is not None:
            sequence_ids = positions.sequence_ids
            if sequence_ids is None:
                sequence_ids = sequences_of_positions(pattern, positions.position_ids, sizes)
            whole = _with_packing(request, Positions(positions.position_ids, sequence_ids))
        return masking_utils.eager_mask(**{**whole, "allow_is_bidirectional_skip": False})

    shape = (sizes[0], 1, *sizes[1:])
    return Deferred.of(pattern, build, shape, request.get("dtype"), request.get("device"))


def _pattern(request: dict[str, Any], positions: Positions | None) -> Pattern:
    pattern = _structured_pattern(**request)
    if positions is None:
        return pattern or _dense_pattern(request)
    if positions.sequence_ids is None:
        return replace(pattern or _dense_pattern(request), position_ids=positions.position_ids)
    if pattern is None or pattern.sequence_ids is not None:
        return replace(_dense_pattern(_with_packing(request, positions)), ignores_positions=True)
    return replace(pattern, sequence_ids=positions.sequence_ids)


def _with_packing(request: dict[str, Any], positions: Positions) -> dict[str, Any]:
    """The request that transformers makes for a packed batch."""
    if positions.sequence_ids is None:
        return request
    function = request["mask_function"]
    # Newer releases measure chunks, and a model's own functions, in positions.
    remap = getattr(masking_utils, "remap_positions_for_packed_sequence", None)
    if remap is not None and (request.get("use_vmap") or _promised_chunks(request)):
        function = remap(function, positions.position_ids.expand(request["batch_size"], -1))
    own_sequence = masking_utils.packed_sequence_mask_function(positions.sequence_ids)
    return {**request, "mask_function": masking_utils.and_masks(function, own_sequence)}


def _hides_nothing(pattern: Pattern) -> bool:
    tensors = pattern.padding, pattern.hidden, pattern.sequence_ids
    return pattern.band == FULL and all(tensor is None for tensor in tensors)


def _dense_pattern(request: dict[str, Any]) -> Pattern:
    never_skip = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    hidden = ~masking_utils.sdpa_mask(**{**request, **never_skip})
    real, hidden_keys = request.get("attention_mask"), None
    if real is not None and real.dim() == 2:
        offset = request.get("kv_offset", 0)
        hidden_keys = _hidden_keys(real, request["kv_length"], offset, request["batch_size"])
    padding = None if hidden_keys is None else (None, hidden_keys)
    return Pattern(padding=padding, hidden=hidden)


def _structured_pattern(
    *,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: MaskFunction = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    **request: Any,
) -> Pattern | None:
    """None if only a dense mask can express the request."""
    rule = _recognise(mask_function) or _promised_window(request) or _promised_chunks(request)
    if rule is None or (attention_mask is not None and attention_mask.dim() != 2):
        return None
    hidden_keys = _hidden_keys(attention_mask, kv_length, kv_offset, request["batch_size"])
    diagonal = q_offset - kv_offset  # the key at the first query's own position
    on_device = isinstance(diagonal, Tensor)
    from_start = not on_device and diagonal == 0
    padding = None if hidden_keys is None else (None, hidden_keys)

    if rule.chunk_size or rule.sequence_ids is not None:
        ids = rule.sequence_ids
        if not from_start or kv_offset or q_length != kv_length:
            return None
        if ids is not None and (ids.shape[1] != q_length or not _is_sorted(ids)):
            return None
        chunk_size = rule.chunk_size if rule.chunk_size < q_length else 0
        pattern = Pattern(rule.band, padding=padding, sequence_ids=ids)
        return replace(pattern, chunk_size=chunk_size, device=request.get("device"))
    if from_start or rule.band == FULL:
        return Pattern(rule.band, padding=padding)
    if hidden_keys is None and not on_device and diagonal + q_length == kv_length:
        return Pattern(rule.band, bottom_right=True)
    if rule.band.right != 0 or not (on_device or 0 < diagonal <= kv_length - q_length):
        return None

    # Queries and keys that end on the same token line up at the bottom right.
    positions = torch.arange(kv_length, device=request.get("device"))
    unwritten = (positions >= diagonal + q_length).expand(request["batch_size"], -1)
    hidden_keys = unwritten.contiguous() if hidden_keys is None else hidden_keys | unwritten
    hidden_queries = hidden_keys[:, positions[:q_length] + diagonal]
    return Pattern(rule.band, bottom_right=True, padding=(hidden_queries, hidden_keys))


def _hidden_keys(real: Tensor | None, length: int, offset: int, batch: int) -> Tensor | None:
    if real is None:
        return None
    real = masking_utils.prepare_padding_mask(real, length, offset)[:, offset : offset + length]
    if not is_tracing(real) and real.all():
        return None
    return real.expand(batch, -1).logical_not()


def _is_sorted(sequence_ids: Tensor) -> bool:
    """Whether each sequence is known to lie in one piece."""
    return not is_tracing(sequence_ids) and bool((sequence_ids.diff() >= 0).all())


class _Rule(NamedTuple):
    band: Band = FULL
    sequence_ids: Tensor | None = None  # [batch, length]: tokens see only their own sequence
    chunk_size: int = 0


# transformers composes masks from closures. All that one factory makes share a code object.
_AND = masking_utils.and_masks().__code__
_PAST_WINDOW = masking_utils.sliding_window_overlay(1).__code__
_TWO_SIDED_WINDOW = masking_utils.sliding_window_bidirectional_overlay(1).__code__
_PACKED = masking_utils.packed_sequence_mask_function(None).__code__


def _recognise(function: MaskFunction) -> _Rule | None:
    """What a mask function computes, if it is made only of parts that we know."""
    if function is masking_utils.causal_mask_function:
        return _Rule(CAUSAL)
    if function is masking_utils.bidirectional_mask_function:
        return _Rule(FULL)
    if torch.compiler.is_compiling():  # it cannot look into closures
        return None
    code = getattr(function, "__code__", None)
    if code is None or code not in (_AND, _PAST_WINDOW, _TWO_SIDED_WINDOW, _PACKED):
        return None
    captured = [cell.cell_contents for cell in function.__closure__ or ()]
    if len(captured) != 1:
        return None
    (argument,) = captured
    if code is _AND:
        return _intersection([_recognise(part) for part in argument])
    if code is _PACKED:
        return _Rule(sequence_ids=argument)
    if not isinstance(argument, int) or argument < 1:
        return None
    return _Rule(Band(left=argument - 1) if code is _PAST_WINDOW else Band(argument, argument))


def _intersection(rules: list[_Rule | None]) -> _Rule | None:
    known = [rule for rule in rules if rule is not None]
    sequence_ids = [rule.sequence_ids for rule in known if rule.sequence_ids is not None]
    if len(known) < len(rules) or len(sequence_ids) > 1:
        return None
    band = reduce(Band.within, (rule.band for rule in known), FULL)
    return _Rule(band, next(iter(sequence_ids), None))


def _promised_window(request: dict[str, Any]) -> _Rule | None:
    """transformers lets SDPA skip a mask only if nothing is laid over its window or its chunks."""
    size, config = request.get("local_size"), request.get("config")
    if not size or size != getattr(config, "sliding_window", None):
        return None
    if size == getattr(config, "attention_chunk_size", None):
        return None
    if request.get("allow_is_causal_skip"):
        return _Rule(Band(size - 1, 0))
    return _Rule(Band(size, size)) if request.get("allow_is_bidirectional_skip") else None


def _promised_chunks(request: dict[str, Any]) -> _Rule | None:
    size, config = request.get("local_size"), request.get("config")
    if not size or size == getattr(config, "sliding_window", None):
        return None
    is_chunked = size == getattr(config, "attention_chunk_size", None)
    is_plain = request.get("allow_is_causal_skip")
    return _Rule(CAUSAL, chunk_size=size) if is_chunked and is_plain else None
