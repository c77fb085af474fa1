"""The description of one attention call, as plain data."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cached_property

from te_attn._core.score.program import ScoreFunction

MOST_DECODED_ROWS = 16  # a call with more queries is no step of decoding

_FIRST_FEATURES: dict[str, Callable[[Problem], object]] = {
    "grouped_heads": lambda p: p.kv_heads != p.heads,
    "unequal_head_sizes": lambda p: p.head_qk != p.head_v,
    "thd": lambda p: "thd" in (p.q_format, p.kv_format),
    "paged_cache": lambda p: p.kv_format == "paged",
    "padding": lambda p: p.padding != "none",
    "window": lambda p: p.window != (-1, -1),  # causality is one
    "bottom_right": lambda p: p.bottom_right,
    "arbitrary_mask": lambda p: p.mask_type == "arbitrary",
    "softcap": lambda p: p.softcap,
    "bias": lambda p: p.has_bias_tensor,
    "alibi": lambda p: p.bias_type == "alibi",
    "sink": lambda p: p.has_sink,
    "dropout": lambda p: p.dropout,
    "offsets": lambda p: p.has_offsets,
    "gradient": lambda p: p.needs_grad,
    "bias_gradient": lambda p: p.needs_bias_grad,
    "lse": lambda p: p.returns_lse,
    "max_logit": lambda p: p.returns_max_logit,
    "deterministic": lambda p: p.deterministic,
}
# What a backend that declares nothing is taken to know. Its rules cannot refuse a feature that is
# newer than it is, so this set never grows.
FIRST_FEATURES = frozenset(_FIRST_FEATURES)
_FEATURES = _FIRST_FEATURES | {  # a new feature goes here
    "precise": lambda p: p.precise,
    "batch_invariant": lambda p: p.batch_invariant,
    "e4m3": lambda p: p.e4m3,
    "score_function": lambda p: p.score_function,
    "block_mask": lambda p: p.has_block_mask,
    "shared_dropout": lambda p: p.shares_dropout,
}


@dataclass(frozen=True, kw_only=True)
class Problem:
    """Everything about a call but the values in its tensors."""

    dtype: str  # "float16", "bfloat16", "float32" or "float64": the output's, and the inputs'
    e4m3: str = ""  # but for these, which have 8 bits: "kv" or "qkv"
    batch: int  # number of sequences
    heads: int
    kv_heads: int
    head_qk: int
    head_v: int
    # Rows of one batch entry. For thd, the caller's max_seqlen, or all tokens if none was given.
    seq_q: int
    seq_kv: int
    # Rows of a thd buffer, gaps and tail included; 0 for the other formats.
    tokens_q: int = 0
    tokens_kv: int = 0

    q_format: str = "bshd"  # "bshd", "sbhd" or "thd"
    kv_format: str = "bshd"  # the same, or "paged"
    layout: str = "bshd_bshd_bshd"  # TE's name, for the log; backends follow the real strides

    mask_type: str = "no_mask"
    has_block_mask: bool = False  # the arbitrary mask is given by blocks
    padding: str = "none"  # what gives the real lengths: "none", "cu_seqlens" or "mask"
    has_gaps: bool = False  # cu_seqlens_*_padded were given
    # Causality is folded in: a causal mask has a right bound of 0. -1 is unbounded.
    window: tuple[int, int] = (-1, -1)
    bottom_right: bool = False

    scale: float = 1.0
    softcap: float = 0.0  # 0 is off
    bias_type: str = "no_bias"
    bias_shape: tuple[int, ...] = ()
    bias_dtype: str = ""  # the inputs' dtype or "float32"
    slopes_per_sequence: bool = False  # the ALiBi slopes have a batch axis
    score_function: ScoreFunction | None = None
    has_sink: bool = False
    dropout: float = 0.0
    shares_dropout: bool = False  # one pattern serves all sequences and heads, as Flax's default

    # A shard of a larger problem masks, biases and drops as the whole would.
    has_offsets: bool = False  # queries and keys may start at different positions
    head_offset: int = 0
    batch_offset: int = 0

    needs_grad: bool = False
    needs_bias_grad: bool = False
    captured_gradients: tuple[int, ...] = ()  # the slots of the captured tensors that need one
    higher_order: bool = False  # torch.func, forward mode, or a second derivative
    returns_lse: bool = False  # so the backward may receive a gradient for it
    returns_max_logit: bool = False
    deterministic: bool = False
    precise: bool = False  # docs/precision.md describes these two
    batch_invariant: bool = False
    fp8: bool = False  # 8-bit products are permitted. A backend sees True only if it uses them

    # The feature and dtype of each operand given that no field above describes.
    other_operands: tuple[tuple[str, str], ...] = ()

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        # Worked out once, as the problem is the key of several caches.
        return hash(tuple(getattr(self, field.name) for field in fields(self)))

    @cached_property
    def features(self) -> frozenset[str]:
        """What the call uses beyond the forward of full attention over dense tensors."""
        used = [name for name, is_used in _FEATURES.items() if is_used(self)]
        return frozenset(used + [feature for feature, _ in self.other_operands])

    @property
    def like_key_lengths(self) -> range | None:
        """For a step of decoding: the key lengths with the same highest bit, which share a plan."""
        shortest = 1 << self.seq_kv.bit_length() >> 1
        is_step = 0 < self.seq_q <= min(MOST_DECODED_ROWS, shortest // 2) and not self.needs_grad
        is_dense = self.kv_format in ("bshd", "sbhd")
        is_shared = is_step and is_dense and not self.has_block_mask  # whose length is checked
        return range(shortest, 2 * shortest) if is_shared else None

    @cached_property
    def is_empty(self) -> bool:
        """Whether there is no score at all."""
        rows_q = self.tokens_q if self.q_format == "thd" else self.seq_q
        rows_kv = self.tokens_kv if self.kv_format == "thd" else self.seq_kv
        return 0 in (self.batch, self.seq_q, self.seq_kv, rows_q, rows_kv)

    @property
    def needs_captured_grad(self) -> bool:
        return bool(self.captured_gradients)

    @property
    def has_bias_tensor(self) -> bool:
        return self.bias_type in ("pre_scale_bias", "post_scale_bias")

    @property
    def bias_scale(self) -> float:
        """What the bias tensor is multiplied by before it joins the scaled score."""
        return self.scale if self.bias_type == "pre_scale_bias" else 1.0
