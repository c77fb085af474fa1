"""A mask of transformers, described by its structure."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from te_attn.integrations._band import FULL, Band

Sizes = tuple[int, int, int]  # batch, queries, keys


class Packing(NamedTuple):
    """Where the sequences lie in the flattened batch."""

    cu_seqlens_q: Tensor
    cu_seqlens_kv: Tensor
    max_seqlen_q: int | None
    max_seqlen_kv: int | None


@dataclass(frozen=True)
class Pattern:
    """Which keys each query sees. In the masks, True hides."""

    band: Band = FULL
    bottom_right: bool = False
    padding: tuple[Tensor | None, Tensor] | None = None  # of the queries and of the keys
    packing: Packing | None = None
    order: Tensor | None = None  # of the flattened tokens, if `packing` needs the padding last
    hidden: Tensor | None = None  # [batch, 1, queries, keys], when nothing simpler will do

    # What `separate` has yet to turn into `packing` or `hidden`.
    chunk_size: int = 0  # tokens see only their own chunk of their sequence
    device: torch.device | None = None  # on which to number the chunks
    sequence_ids: Tensor | None = None  # [batch, length], never falling along a row
    position_ids: Tensor | None = None  # as given to the mask, for a model that passes none on
    ignores_positions: bool = False
    last_separated: list[Any] = field(default_factory=list)  # the last question, and its answer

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

    def is_off(self, q: Tensor) -> bool:
        """Whether its tensors are on another device than `q`."""
        if self.packing is not None:
            return self.packing.cu_seqlens_q.device != q.device
        if self.hidden is not None:
            return self.hidden.device != q.device
        return self.padding is not None and self.padding[1].device != q.device
