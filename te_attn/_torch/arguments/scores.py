"""Checks the tensors that change scores: the mask, the bias, the ALiBi slopes and the sink."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from te_attn._torch.arguments.qkv import Sizes
from te_attn._torch.arguments.rows import boolean
from te_attn._torch.arguments.scalars import tensor
from te_attn._torch.backends.flash import pack_mask
from te_attn._torch.block_mask import make_tables
from te_attn._torch.internals import count_changes
from te_attn._version import __version__

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask


class PreparedMask:
    """What `prepare_mask` returns."""

    def __init__(self, mask: Tensor, packed: Tensor | None) -> None:
        self._mask, self._packed, self._changes = mask, packed, _changes_to(mask)

    def __getstate__(self) -> dict[str, Any]:
        is_current = _changes_to(self._mask) == self._changes
        return {"_mask": self._mask, "packed_by": {__version__: self._packed} if is_current else {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy counts its own changes. Another release may pack otherwise."""
        self._mask, self._packed = state["_mask"], state.get("packed_by", {}).get(__version__)
        self._changes = _changes_to(self._mask)

    def _open(self) -> tuple[Tensor, Tensor | None]:
        """The mask and its packed form."""
        changes = _changes_to(self._mask)
        if changes is not None and self._changes not in (None, changes):
            raise ValueError(
                "attention_mask was changed in place after prepare_mask; "
                "expected it to be prepared again"
            )
        return self._mask, self._packed

    def __repr__(self) -> str:
        return f"PreparedMask(shape={list(self._mask.shape)}, device={self._mask.device})"


class PreparedBlockMask:
    """What `prepare_mask` makes of a `BlockMask`. It keeps nothing of the mask itself."""

    def __init__(self, tables: Sequence[Tensor], lengths: Sequence[int]) -> None:
        self._blocks, self._bits, self._order = tables
        self.shape = (*self._blocks.shape[:2], *lengths)

    def dim(self) -> int:
        return 4

    def _open(self) -> tuple[Any, ...]:
        return self._blocks, self._bits, self._order, *self.shape

    def __repr__(self) -> str:
        return f"PreparedBlockMask(shape={list(self.shape)}, device={self._blocks.device})"


PerScore = Tensor | PreparedBlockMask | None


def prepare_mask(mask: Tensor | BlockMask) -> PreparedMask | PreparedBlockMask:
    """Prepare an arbitrary mask once, for use as the `attention_mask` of many calls.

    `mask` is boolean, True hides, and it broadcasts to [batch, heads, seq_q, seq_kv]. It must not
    change while the result is in use.

    It may also be FlexAttention's `BlockMask`, in which True shows. Its `mask_mod` is evaluated
    here, on the partial blocks, so later changes to what it reads are not seen. This waits for the
    device: do it outside `torch.compile` and before capturing a CUDA graph.
    """
    if not isinstance(mask, Tensor) and hasattr(mask, "kv_indices"):
        return PreparedBlockMask(make_tables(mask), [*map(int, mask.seq_lengths)])
    mask = _at_most_four_axes("mask", boolean("mask", mask, None))
    mask = mask if mask.dim() == 4 else mask[(None,) * (4 - mask.dim())]
    can_pack = type(mask) is Tensor and not torch.compiler.is_compiling()
    return PreparedMask(mask, pack_mask(mask) if can_pack else None)


def _changes_to(mask: Tensor) -> int | None:
    """torch's count of in-place changes, where it keeps one."""
    return None if torch.compiler.is_compiling() or mask.is_inference() else count_changes(mask)


def read_mask(value: Any, device: torch.device) -> tuple[PerScore, dict[str, Any]]:
    """An arbitrary mask, for its shape, and the operands that hold it."""
    if isinstance(value, PreparedBlockMask):
        blocks = tensor("attention_mask", value._blocks, device)
        return value, {"mask_blocks": blocks, "mask_bits": value._bits, "mask_order": value._order}
    if isinstance(value, PreparedMask):
        mask, packed = value._open()
        return mask, {"mask": tensor("attention_mask", mask, device), "packed_mask": packed}
    if not isinstance(value, Tensor) and hasattr(value, "kv_indices"):
        raise TypeError("attention_mask is a BlockMask; expected te_attn.prepare_mask's result")
    if value is None:
        raise ValueError("attention_mask is None; attn_mask_type 'arbitrary' expects a tensor")
    mask = _at_most_four_axes("attention_mask", boolean("attention_mask", value, device))
    return mask, {"mask": mask}


def read_bias(value: Any, bias_type: str, device: torch.device) -> Tensor | None:
    takes_tensor = bias_type in ("pre_scale_bias", "post_scale_bias")
    if takes_tensor != (value is not None):
        came, expected = ("None", "a tensor") if takes_tensor else ("given", "None")
        raise ValueError(
            f"core_attention_bias is {came}; "
            f"core_attention_bias_type {bias_type!r} expects {expected}"
        )
    if value is None:
        return None
    bias = _floating("core_attention_bias", value, device)
    if bias.dim() != 4:
        raise ValueError(
            f"core_attention_bias has shape {list(bias.shape)}; "
            "expected four axes that broadcast to [batch, heads, seq_q, seq_kv]"
        )
    return bias


def check_broadcasts(name: str, value: PerScore, whole: tuple[int, ...]) -> None:
    if value is None:
        return
    for size, full in zip(value.shape, whole[4 - value.dim() :], strict=True):
        if size != 1 and size != full:
            raise ValueError(
                f"{name} has shape {list(value.shape)}; expected one that broadcasts to "
                f"[batch, heads, seq_q, seq_kv] = {list(whole)}"
            )


def check_captured(captured: Sequence[Tensor], device: torch.device) -> None:
    """As in torch's own operations, a single number may stay on the CPU."""
    for each in captured:
        is_number = each.is_cpu and each.numel() == 1
        tensor("a tensor that the score function reads", each, None if is_number else device)


def read_slopes(value: object, bias_type: str, sizes: Sizes, device: torch.device) -> Tensor | None:
    if value is None:
        return None
    if bias_type != "alibi":
        raise ValueError(
            f"alibi_slopes is given, so core_attention_bias_type is expected to be 'alibi', "
            f"not {bias_type!r}"
        )
    given = _floating("alibi_slopes", value, device)
    shape = (1, *given.shape) if given.dim() == 1 else given.shape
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
    return given


def read_sink(value: object, heads: int, device: torch.device | None) -> Tensor | None:
    if value is None:
        return None
    sink = _floating("softmax_offset", value, device)
    if sink.dim() != 1 or sink.shape[0] != heads:
        raise ValueError(f"softmax_offset has shape {list(sink.shape)}; expected [{heads}]")
    return sink


def _floating(name: str, value: object, device: torch.device | None) -> Tensor:
    checked = tensor(name, value, device)
    if not checked.is_floating_point():
        raise TypeError(f"{name} is {checked.dtype}; expected a floating-point dtype")
    return checked


def _at_most_four_axes(name: str, mask: Tensor) -> Tensor:
    if mask.dim() > 4:
        raise ValueError(
            f"{name} has shape {list(mask.shape)}; "
            "expected one that broadcasts to [batch, heads, seq_q, seq_kv]"
        )
    return mask
