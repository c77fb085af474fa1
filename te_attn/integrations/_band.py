"""Says "these keys around the diagonal" in the keywords of `te_attn.attention`."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

UNBOUNDED = sys.maxsize


class Band(NamedTuple):
    """How far to each side of the diagonal a query sees, inclusive."""

    left: int = UNBOUNDED
    right: int = UNBOUNDED

    @classmethod
    def of_window(cls, window: Sequence[int]) -> Band:
        """From flash-attn's (left, right), where a negative bound is no bound."""
        return cls(*(UNBOUNDED if bound < 0 else bound for bound in window))

    def within(self, other: Band) -> Band:
        return Band(min(self.left, other.left), min(self.right, other.right))

    def keywords(self, masking: str = "no_mask", *, bottom_right: bool = False) -> dict[str, Any]:
        """`masking` says what else hides keys: "no_mask", "padding" or "arbitrary"."""
        if self.right == 0 and masking != "arbitrary":
            prefix = "padding_" if masking == "padding" else ""
            mask_type = f"{prefix}causal_bottom_right" if bottom_right else f"{prefix}causal"
        else:
            mask_type = masking
        return {
            "attn_mask_type": mask_type,
            "window_size": (self.left, self.right),
            "bottom_right_diagonal": bottom_right,
        }


FULL = Band()
CAUSAL = Band(right=0)
