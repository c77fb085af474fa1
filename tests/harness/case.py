"""One test problem as plain data. Its repr is short, and can be pasted back into a test."""

from dataclasses import MISSING, dataclass, fields, replace

import torch

DTYPES = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp32": torch.float32,
    "fp64": torch.float64,
}


@dataclass(frozen=True, repr=False)
class Case:
    """A whole problem. `seed` decides the values in its tensors."""

    seq_q: int
    seq_kv: int
    batch: int = 2
    heads: int = 4
    kv_heads: int = 4
    head_qk: int = 64
    head_v: int = 64
    dtype: str = "bf16"

    format: str = "bshd"
    packing: str = ""  # how q, k and v share a buffer: "3hd", "h3d", "2hd" or "h2d"
    declared: bool = False  # the shared buffer is passed as qkv_layer or kv_layer
    memory: str = "dense"  # or "transposed", "sliced", "misaligned", "strided"
    values_in_keys: bool = False  # v is a view of k's first columns
    page_size: int = 0  # if set, keys and values are read from a paged cache

    mask_type: str = "no_mask"
    lengths_q: tuple = ()  # real rows of each sequence, if there is padding
    lengths_kv: tuple = ()
    padding: str = "cu_seqlens"  # or a mask that pads on the "right", "left", "both", with "holes"
    gap: int = 0  # thd: each sequence's storage is rounded up to a multiple of this
    tail: int = 0  # thd: unused rows after the last sequence
    max_seqlen: bool = True  # thd: seq_q and seq_kv are passed on
    garbage: str = "nan"  # what padding holds
    window: tuple | None = None  # a side that is None has no bound
    bottom_right: bool | None = None

    mask_axes: str = "bhqk"  # of an arbitrary mask; "1" in place of a letter broadcasts
    mask_pattern: str = "random"  # or "blocks", "ragged_blocks"
    prepared: bool = False

    scale: float | None = None
    softcap: float = 0.0
    bias_type: str = "no_bias"
    bias_axes: str = "bhqk"
    bias_fp32: bool = False
    bias_grad: bool = True
    slope_axes: str = ""  # of given ALiBi slopes: "h" or "bh"
    softmax_type: str = "vanilla"
    dropout: float = 0.0

    lse: bool = False
    max_logit: bool = False
    train: bool = True
    deterministic: bool = False
    backward: str = ""  # forces one of flash's algorithms: "one_pass" or "two_pass"
    values: str = "normal"  # or "peaked", "large", "common_key"
    seed: int = 0

    def __repr__(self):
        shown = (
            repr(value) if field.default is MISSING else f"{field.name}={value!r}"
            for field in fields(self)
            if (value := getattr(self, field.name)) != field.default
        )
        return f"Case({', '.join(shown)})"

    def but(self, **changes):
        return replace(self, **changes)

    def shape(self, axes):
        sizes = {"b": self.batch, "h": self.heads, "q": self.seq_q, "k": self.seq_kv, "1": 1}
        return tuple(sizes[axis] for axis in axes)

    @property
    def torch_dtype(self):
        return DTYPES[self.dtype]

    @property
    def softmax_scale(self):
        return self.head_qk**-0.5 if self.scale is None else self.scale

    @property
    def bias_scale(self):
        return self.softmax_scale if self.bias_type == "pre_scale_bias" else 1

    @property
    def is_padded(self):
        return "padding" in self.mask_type or bool(self.lengths_q)

    @property
    def has_bias_tensor(self):
        return self.bias_type.endswith("scale_bias")

    @property
    def has_visible_rows(self):
        if self.is_padded:
            return any(q and kv for q, kv in zip(self.lengths_q, self.lengths_kv, strict=True))
        return bool(self.batch and self.seq_q and self.seq_kv)


def packed(lengths_q, lengths_kv=None, mask_type="padding_causal", **settings):
    """A thd case with these sequences."""
    lengths_kv = lengths_q if lengths_kv is None else lengths_kv
    gap = settings.get("gap") or 1
    return Case(
        *(round_up(max(lengths), gap) for lengths in (lengths_q, lengths_kv)),
        batch=len(lengths_q),
        format="thd",
        mask_type=mask_type,
        lengths_q=tuple(lengths_q),
        lengths_kv=tuple(lengths_kv),
        **settings,
    )


def round_up(number, multiple):
    return -(-number // multiple) * multiple
