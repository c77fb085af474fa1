"""Turns transformers' mask functions into bands, padding and lengths instead of dense tensors."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from te_attn.integrations._band import CAUSAL, FULL, Band
from te_attn.integrations._deferred import Deferred

MaskFunction = Callable[..., Any]


class Packing(NamedTuple):
    """Where the sequences lie in the flattened batch."""

    cu_seqlens_q: Tensor
    cu_seqlens_kv: Tensor
    max_seqlen_q: int | None
    max_seqlen_kv: int | None


@dataclass(frozen=True)
class Pattern:
    """Which keys each query sees. In the tensors, True hides."""

    band: Band = FULL
    bottom_right: bool = False
    padding: tuple[Tensor | None, Tensor] | None = None  # of the queries and of the keys
    packing: Packing | None = None
    hidden: Tensor | None = None  # [batch, 1, queries, keys], when nothing simpler will do

    # What _transformers_packing.py needs to know.
    chunk_size: int = 0  # of `hidden`, if that is causal within chunks and nothing more
    is_split: bool = False  # it needs no look at `position_ids`
    last_split: list[Any] = field(default_factory=list)  # the positions last seen, and the result

    def keywords(self) -> dict[str, Any]:
        extra: dict[str, Any]
        if self.packing is not None:
            masking, extra = "padding", self.packing._asdict()
        elif self.hidden is not None:  # which includes the padding
            masking, extra = "arbitrary", {"attention_mask": self.hidden}
        elif self.padding is not None:
            masking, extra = "padding", {"attention_mask": self.padding}
        else:
            masking, extra = "no_mask", {}
        return {**self.band.keywords(masking, bottom_right=self.bottom_right), **extra}


def create_mask(**request: Any) -> Tensor | None:
    """The entry in transformers' mask interface.

    Model code sees the additive mask of `eager`, which is built only if that code reads it.
    """
    # A static cache advances its length in place.
    if isinstance(request.get("q_offset"), Tensor):
        request["q_offset"] = request["q_offset"].clone()
    pattern = _structured_pattern(**request)
    if pattern is None:
        pattern = _dense_pattern(request)
    elif request.get("allow_is_bidirectional_skip") and _hides_nothing(pattern):
        return None

    def build() -> Tensor:
        return masking_utils.eager_mask(**{**request, "allow_is_bidirectional_skip": False})

    shape = (request["batch_size"], 1, request["q_length"], request["kv_length"])
    return Deferred.of(pattern, build, shape, request.get("dtype"), request.get("device"))


def _hides_nothing(pattern: Pattern) -> bool:
    return pattern.band == FULL and pattern.padding is None and pattern.packing is None


def _dense_pattern(request: dict[str, Any]) -> Pattern:
    never_skip = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    hidden = ~masking_utils.sdpa_mask(**{**request, **never_skip})
    real, hidden_keys = request.get("attention_mask"), None
    if real is not None and real.dim() == 2:
        offset = request.get("kv_offset", 0)
        hidden_keys = _hidden_keys(real, request["kv_length"], offset, request["batch_size"])
    padding = None if hidden_keys is None else (None, hidden_keys)
    return Pattern(padding=padding, hidden=hidden, chunk_size=_promised_chunk_size(request))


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
    rule = _recognise(mask_function) or _promised_window(request)
    if rule is None or (attention_mask is not None and attention_mask.dim() != 2):
        return None
    hidden_keys = _hidden_keys(attention_mask, kv_length, kv_offset, request["batch_size"])
    diagonal = q_offset - kv_offset  # the key at the first query's own position
    on_device = isinstance(diagonal, Tensor)
    from_start = not on_device and diagonal == 0

    if rule.sequence_ids is not None:
        # The number of sequences depends on values, which a traced graph cannot follow.
        if not from_start or hidden_keys is not None or is_tracing(rule.sequence_ids):
            return None
        if rule.sequence_ids.shape[1] != q_length or q_length != kv_length:
            return None
        if rule.positions is not None and not _keeps_distances(rule.positions, rule.sequence_ids):
            return None
        return Pattern(rule.band, packing=packing_of(rule.sequence_ids), is_split=True)
    if rule.positions is not None:
        return None
    if from_start or rule.band == FULL:
        return Pattern(rule.band, padding=None if hidden_keys is None else (None, hidden_keys))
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


def _keeps_distances(positions: Tensor, sequence_ids: Tensor) -> bool:
    """Whether positions count up by one within each sequence, as storage does."""
    return bool(((positions.diff() == 1) | (sequence_ids.diff() != 0)).all())


def packing_of(sequence_ids: Tensor) -> Packing:
    is_start = torch.diff(sequence_ids, prepend=sequence_ids[:, :1] - 1) != 0
    bounds = torch.cat([is_start.flatten(), is_start.new_ones(1)]).nonzero().flatten().int()
    longest = int(bounds.diff().max())
    return Packing(bounds, bounds, longest, longest)


class _Rule(NamedTuple):
    band: Band = FULL
    sequence_ids: Tensor | None = None  # [batch, length]: tokens see only their own sequence
    positions: Tensor | None = None  # [batch, length]: the band is measured in these


# transformers composes masks from closures. All that one factory makes share a code object.
_AND = masking_utils.and_masks().__code__
_PAST_WINDOW = masking_utils.sliding_window_overlay(1).__code__
_TWO_SIDED_WINDOW = masking_utils.sliding_window_bidirectional_overlay(1).__code__
_PACKED = masking_utils.packed_sequence_mask_function(None).__code__
_remap = getattr(masking_utils, "remap_positions_for_packed_sequence", None)  # newer releases
_REMAPPED = _remap and _remap(None, None).__code__


def _recognise(function: MaskFunction) -> _Rule | None:
    """What a mask function computes, if it is made only of parts that we know."""
    if function is masking_utils.causal_mask_function:
        return _Rule(CAUSAL)
    if function is masking_utils.bidirectional_mask_function:
        return _Rule(FULL)
    if torch.compiler.is_compiling():  # it cannot look into closures
        return None
    code = getattr(function, "__code__", None)
    if code is None or code not in (_AND, _PAST_WINDOW, _TWO_SIDED_WINDOW, _PACKED, _REMAPPED):
        return None
    captured = [cell.cell_contents for cell in function.__closure__ or ()]
    if code is _REMAPPED and function.__code__.co_freevars == ("mask_function", "position_ids"):
        inner = _recognise(captured[0])
        if inner is None or inner.sequence_ids is not None or inner.positions is not None:
            return None
        return inner._replace(positions=captured[1])
    if code is _REMAPPED or len(captured) != 1:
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
    positions = [rule.positions for rule in known if rule.positions is not None]
    if len(known) < len(rules) or len(sequence_ids) > 1 or len(positions) > 1:
        return None
    band = reduce(Band.within, (rule.band for rule in known), FULL)
    return _Rule(band, next(iter(sequence_ids), None), next(iter(positions), None))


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


def _promised_chunk_size(request: dict[str, Any]) -> int:
    size, config = request.get("local_size"), request.get("config")
    if not size or size == getattr(config, "sliding_window", None):
        return 0
    is_chunked = size == getattr(config, "attention_chunk_size", None)
    return size if is_chunked and request.get("allow_is_causal_skip") else 0
