"""What a call asks for apart from its tensors, as plain data."""

from __future__ import annotations

from typing import NamedTuple

FORMATS = ("sbhd", "bshd", "thd")
MASK_TYPES = (
    "no_mask",
    "padding",
    "causal",
    "padding_causal",
    "causal_bottom_right",
    "padding_causal_bottom_right",
    "arbitrary",
)
BIAS_TYPES = ("no_bias", "pre_scale_bias", "post_scale_bias", "alibi")


class Options(NamedTuple):
    """Checked and normalised. With the tensors' shapes, these make a `Problem`.

    They hold no size of a tensor, so that a compiled graph serves every length.
    """

    q_format: str = "bshd"
    kv_format: str = "bshd"
    # With "qkv", q holds all three; with "kv", k holds both. They are stacked on `packed_axis`.
    packing: str = ""
    packed_axis: int = -3

    mask_type: str = "no_mask"
    window: tuple[int, int] = (-1, -1)  # as in Problem
    bottom_right: bool = False
    max_seqlen_q: int | None = None  # read for thd only
    max_seqlen_kv: int | None = None

    scale: float | None = None  # None is 1 / sqrt(head size)
    softcap: float = 0.0
    bias_type: str = "no_bias"
    dropout: float = 0.0

    head_offset: int = 0
    batch_offset: int = 0
    total_heads: int = 0  # of the whole model, for the default ALiBi slopes; 0 is those at hand

    return_lse: bool = False
    return_max_logit: bool = False
    deterministic: bool = False  # the environment and torch's flag can also ask for it
    backend: str | None = None

    precise: bool = False
    batch_invariant: bool = False  # the environment can also ask for it
    invariant_if_possible: bool = False  # the same, but a call that flash refuses goes without
    fp8: bool = False

    score_function: str | None = None  # as `ScoreFunction.to_text` writes it
    captured_gradients: int = 0  # bit i is set if captured tensor i needs a gradient

    # With "bshd": q, k and v are stored as [batch, heads, seq, d], which saves transposing them.
    heads_first: bool = False

    def key_axis(self) -> int:
        """The axis of k that holds its length, if it is dense."""
        return 2 if self.heads_first else int(self.kv_format == "bshd")
