"""The description of one benchmark row, as plain data."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from te_attn._core.problem import Problem

MODES = ("forward", "train")


@dataclass(frozen=True, kw_only=True)
class Workload:
    name: str
    group: str

    batch: int
    seq_q: int
    seq_kv: int
    heads: int
    kv_heads: int
    head_qk: int
    head_v: int
    dtype: str = "bfloat16"
    format: str = "bshd"
    packed_qkv: bool = False  # q, k and v are slices of one buffer
    lengths: tuple[int, ...] = ()  # of each sequence, in a padded or thd batch
    padding_mask: bool = False  # the lengths come as a mask, not as cu_seqlens
    page_size: int = 0  # of a paged cache; 0 for an ordinary one
    values_in_keys: bool = False  # v is the first columns of k, as in a latent cache

    # The data is standard normal, unless these say otherwise.
    query_gain: float = 1.0  # a large one puts each row's weight on a few keys
    captured_layer: int | None = None  # every sequence holds this layer's q, k and v on real text

    # As DotProductAttention names them. "arbitrary" is causal, and keeps a quarter of the blocks.
    mask_type: str = "causal"
    window: int = -1  # keys before the diagonal that a causal query sees; -1 is all
    bias_type: str = "no_bias"  # a tensor is [1, heads, seq_q, seq_kv], and trainable
    key_bias: bool = False  # it is [batch, 1, 1, seq_kv] instead, and fixed
    float32_bias: bool = False
    score_fn: str = ""  # this and the next name a function in flexible.py
    mask_mod: str = ""  # which makes an "arbitrary" mask a block mask
    dropout: float = 0.0
    softcap: float = 0.0
    sink: bool = False
    deterministic: bool = False

    modes: tuple[str, ...] = MODES
    layers: int = 0  # time a training step of this many transformer layers, not one call
    host_time: bool = False  # time the Python and launch path, not the device
    growing_keys: bool = False  # each timed call has one key more than the last, up to seq_kv

    @property
    def causal(self) -> bool:
        return "causal" in self.mask_type

    @property
    def features(self) -> set[str]:
        """What it needs beyond full or causal attention; a peer lists those that it has."""
        present = {
            "thd": self.format == "thd",
            "padding": bool(self.lengths) and self.format != "thd",
            "pages": self.page_size > 0,
            "mask": self.mask_type == "arbitrary" and not self.mask_mod,
            "block mask": bool(self.mask_mod),
            "score function": bool(self.score_fn),
            "top-left diagonal": self.causal and self.seq_q != self.seq_kv and not self.shift,
            "bottom-right diagonal": self.shift != 0,
            "window": self.window >= 0,
            "bias": self.bias_type.endswith("scale_bias"),
            "alibi": self.bias_type == "alibi",
            "dropout": self.dropout > 0,
            "softcap": self.softcap > 0,
            "sink": self.sink,
            "determinism": self.deterministic,
            "unequal head sizes": self.head_qk != self.head_v,
        }
        return {feature for feature, needed in present.items() if needed}

    @property
    def shift(self) -> int:
        """The key on the diagonal of query 0."""
        top_left = self.mask_type in ("causal", "padding_causal") or not self.causal
        return 0 if top_left else self.seq_kv - self.seq_q

    @property
    def bias_shape(self) -> tuple[int, ...]:
        if "bias" not in self.features:
            return ()
        leading = (self.batch, 1, 1) if self.key_bias else (1, self.heads, self.seq_q)
        return *leading, self.seq_kv

    @property
    def input_elements(self) -> int:
        """Of q, k, v, the output's gradient, and any bias or mask."""
        rows = self.seq_q * self.heads + self.seq_kv * self.kv_heads
        bias = math.prod(self.bias_shape) if self.bias_shape else 0
        mask = self.seq_q * self.seq_kv if "mask" in self.features else 0
        return self.batch * rows * (self.head_qk + self.head_v) + bias + mask

    def problem(self, train: bool) -> Problem:
        """The call as the selector will see it."""
        has_bias = "bias" in self.features
        tokens = sum(self.lengths) if self.format == "thd" else 0
        kv_format = "paged" if self.page_size else self.format
        layout = f"{self.format[:-2]}3hd" if self.packed_qkv else "_".join([self.format] * 3)
        lengths = "cu_seqlens" if self.lengths or self.page_size else "none"
        return Problem(
            dtype=self.dtype,
            batch=self.batch,
            heads=self.heads,
            kv_heads=self.kv_heads,
            head_qk=self.head_qk,
            head_v=self.head_v,
            seq_q=max(self.lengths) if tokens else self.seq_q,
            seq_kv=max(self.lengths) if tokens else self.seq_kv,
            tokens_q=tokens,
            tokens_kv=tokens,
            q_format=self.format,
            kv_format=kv_format,
            layout=f"paged_kv_{layout}" if self.page_size else layout,
            mask_type="padding" if self.page_size else self.mask_type,
            has_block_mask=bool(self.mask_mod),
            padding="mask" if self.padding_mask else lengths,
            window=(self.window, 0) if self.causal else (-1, -1),
            bottom_right="bottom_right" in self.mask_type and bool(self.lengths or self.shift),
            scale=1 / math.sqrt(self.head_qk),
            softcap=self.softcap,
            bias_type=self.bias_type,
            bias_shape=self.bias_shape,
            bias_dtype=("float32" if self.float32_bias else self.dtype) if has_bias else "",
            has_sink=self.sink,
            dropout=self.dropout,
            needs_grad=train or self.dropout > 0,
            needs_bias_grad=train and has_bias and not self.key_bias,
            deterministic=self.deterministic,
        )


def make_row(
    group: str, name: str, batch: int, seq: int, heads: tuple[int, int], head: int, **features: Any
) -> Workload:
    sizes: dict[str, Any] = {"seq_q": seq, "seq_kv": seq, "head_qk": head, "head_v": head}
    return Workload(
        name=name, group=group, batch=batch, heads=heads[0], kv_heads=heads[1], **sizes | features
    )
