"""Checks the tensors that change scores: the mask, the bias, the ALiBi slopes and the sink."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from te_attn._arguments.qkv import Sizes
from te_attn._arguments.rows import boolean
from te_attn._arguments.scalars import tensor
from te_attn._backends.flash import pack_mask
from te_attn._ops.layout import statistics_dtype
from te_attn._version import __version__


class PreparedMask:
    """What `prepare_mask` returns."""

    def __init__(self, mask: Tensor, packed: Tensor | None) -> None:
        self._mask, self._packed, self._version = mask, packed, _version_of(mask)

    def __getstate__(self) -> dict[str, Any]:
        is_current = _version_of(self._mask) == self._version
        return {"_mask": self._mask, "packed_by": {__version__: self._packed} if is_current else {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy counts its own changes. Another release may pack otherwise."""
        self._mask, self._packed = state["_mask"], state.get("packed_by", {}).get(__version__)
        self._version = _version_of(self._mask)

    def __repr__(self) -> str:
        return f"PreparedMask(shape={list(self._mask.shape)}, device={self._mask.device})"


def prepare_mask(mask: Tensor) -> PreparedMask:
    """Prepare an arbitrary mask once, for use as the `attention_mask` of many calls.

    `mask` is boolean, True hides, and it broadcasts to [batch, heads, seq_q, seq_kv]. It must not
    change while the result is in use.
    """
    mask = _four_axes("mask", boolean("mask", mask, None))
    can_pack = type(mask) is Tensor and not torch.compiler.is_compiling()
    return PreparedMask(mask, pack_mask(mask) if can_pack else None)


def _version_of(mask: Tensor) -> int | None:
    """torch's count of in-place changes, where it keeps one."""
    return None if torch.compiler.is_compiling() or mask.is_inference() else mask._version


def read_mask(value: Any, device: torch.device) -> tuple[Tensor, Tensor | None]:
    """An arbitrary mask with four axes, and its packed form if it was prepared."""
    if isinstance(value, PreparedMask):
        version = _version_of(value._mask)
        if version is not None and value._version not in (None, version):
            raise ValueError(
                "attention_mask was changed in place after prepare_mask; "
                "expected it to be prepared again"
            )
        return tensor("attention_mask", value._mask, device), value._packed
    if value is None:
        raise ValueError("attention_mask is None; attn_mask_type 'arbitrary' expects a tensor")
    return _four_axes("attention_mask", boolean("attention_mask", value, device)), None


def read_bias(value: Any, bias_type: str, q: Tensor) -> Tensor | None:
    takes_tensor = bias_type in ("pre_scale_bias", "post_scale_bias")
    if takes_tensor != (value is not None):
        came, expected = ("None", "a tensor") if takes_tensor else ("given", "None")
        raise ValueError(
            f"core_attention_bias is {came}; "
            f"core_attention_bias_type {bias_type!r} expects {expected}"
        )
    if value is None:
        return None
    bias = _floating("core_attention_bias", value, q.device)
    if bias.dim() != 4:
        raise ValueError(
            f"core_attention_bias has shape {list(bias.shape)}; "
            "expected four axes that broadcast to [batch, heads, seq_q, seq_kv]"
        )
    return bias if bias.dtype in (q.dtype, torch.float32) else bias.float()


def check_broadcasts(name: str, value: Tensor, sizes: Sizes) -> None:
    whole = (sizes.batch, sizes.heads, sizes.seq_q, sizes.seq_kv)
    for size, full in zip(value.shape, whole, strict=True):
        if size != 1 and size != full:
            raise ValueError(
                f"{name} has shape {list(value.shape)}; expected one that broadcasts to "
                f"[batch, heads, seq_q, seq_kv] = {list(whole)}"
            )


def read_slopes(value: object, bias_type: str, sizes: Sizes, device: torch.device) -> Tensor:
    if bias_type != "alibi":
        raise ValueError(
            f"alibi_slopes is given, so core_attention_bias_type is expected to be 'alibi', "
            f"not {bias_type!r}"
        )
    given = _floating("alibi_slopes", value, device)
    slopes = given[None] if given.dim() == 1 else given
    shape = slopes.shape
    if len(shape) != 2 or shape[1] != sizes.heads or (shape[0] != 1 and shape[0] != sizes.batch):
        raise ValueError(
            f"alibi_slopes has shape {list(given.shape)}; "
            f"expected {[sizes.heads]} or {[sizes.batch, sizes.heads]}"
        )
    if given.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            "alibi_slopes requires a gradient, and gets none; "
            "expected a constant. To learn slopes, build a post_scale_bias from them"
        )
    return slopes.float().contiguous()


def read_sink(value: object, heads: int, q: Tensor) -> Tensor:
    sink = _floating("softmax_offset", value, q.device)
    if sink.dim() != 1 or sink.shape[0] != heads:
        raise ValueError(f"softmax_offset has shape {list(sink.shape)}; expected [{heads}]")
    return sink.to(statistics_dtype(q.dtype)).contiguous()


def _floating(name: str, value: object, device: torch.device) -> Tensor:
    checked = tensor(name, value, device)
    if not checked.is_floating_point():
        raise TypeError(f"{name} is {checked.dtype}; expected a floating-point dtype")
    return checked


def _four_axes(name: str, mask: Tensor) -> Tensor:
    if mask.dim() > 4:
        raise ValueError(
            f"{name} has shape {list(mask.shape)}; "
            "expected one that broadcasts to [batch, heads, seq_q, seq_kv]"
        )
    return mask if mask.dim() == 4 else mask[(None,) * (4 - mask.dim())]
