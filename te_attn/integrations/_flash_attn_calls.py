"""Restates flash-attn's arguments as te_attn's."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from te_attn._core.operands import Operands
from te_attn._core.options import Options
from te_attn._torch.arguments.call import Checked, check_call
from te_attn._torch.arguments.options import IF_POSSIBLE
from te_attn._torch.arguments.qkv import E4M3
from te_attn._torch.arguments.rows import cumulative, integers
from te_attn._torch.arguments.scalars import tensor
from te_attn._torch.op.attend import attend_checked, check_only
from te_attn._torch.op.layout import output_dtype
from te_attn.integrations._band import CAUSAL, Band
from te_attn.integrations._scalars import flag, number

_LARGEST_INDEX = 2**31 - 1
_DESCALES = ("q_descale", "k_descale", "v_descale")


def visible_band(causal: bool, window_size: Any) -> Band:
    if hasattr(window_size, "tolist"):  # a tensor or an array
        window_size = window_size.tolist()
    if not isinstance(window_size, (tuple, list)) or len(window_size) != 2:
        raise TypeError(f"window_size is {window_size!r}; expected a pair (left, right)")
    band = Band.of_window([number("window_size", bound) for bound in window_size])
    return band.within(CAUSAL) if flag("causal", causal) else band


def score_keywords(
    masking: str,
    softmax_scale: float | None,
    causal: bool,
    window_size: Sequence[int],
    softcap: float,
    alibi_slopes: Tensor | None,
) -> dict[str, Any]:
    """flash-attn aligns masks and ALiBi at the bottom right."""
    if isinstance(softmax_scale, bool):
        raise TypeError(
            f"softmax_scale is {softmax_scale}; expected a number or None. The order of arguments "
            "is FlashAttention-2's, not 3's: pass softmax_scale and causal by keyword"
        )
    return {
        **visible_band(causal, window_size).keywords(masking, bottom_right=True),
        "softmax_scale": number("softmax_scale", softmax_scale),
        "softcap": number("softcap", softcap),
        "core_attention_bias_type": "no_bias" if alibi_slopes is None else "alibi",
        "alibi_slopes": alibi_slopes,
    }


def kernel_keywords(
    q: Any, k: Any, descales: Sequence[Tensor | None], num_splits: int | None
) -> dict[str, Any]:
    """As in FlashAttention-3, a descale is not read beside an input that is not e4m3."""
    keywords: dict[str, Any] = {"batch_invariant": IF_POSSIBLE} if num_splits == 1 else {}
    for name, descale, matrix in zip(_DESCALES, descales, (q, k, k), strict=True):
        if descale is not None and getattr(matrix, "dtype", None) == E4M3:
            keywords[name] = descale
    return keywords


def as_flash_attn_lse(lse: Tensor) -> Tensor:
    return lse.masked_fill(lse == -math.inf, math.inf)


def indices(name: str, value: object, shape: tuple[int, ...], device: torch.device) -> Tensor:
    """A checked int32 tensor. -1 in `shape` allows any size."""
    checked = integers(name, value, device)
    sizes = zip(checked.shape, shape, strict=True)
    if checked.dim() != len(shape) or any(wanted not in (-1, size) for size, wanted in sizes):
        expected = ", ".join("any" if size == -1 else str(size) for size in shape)
        raise ValueError(f"{name} has shape {list(checked.shape)}; expected [{expected}]")
    if checked.dtype == torch.int64:  # a value that wrapped around could look right
        checked = checked.clamp(-1, _LARGEST_INDEX)
    return checked.int().contiguous()


def used_rows(side: str, cu_seqlens: Tensor, used: Any, leftpad: Any = None) -> dict[str, Tensor]:
    """Keywords for sequences that fill only rows `leftpad` to `used` of their place in a buffer."""
    letter = side[0]  # flash-attn says "k" for "kv"
    bounds = cumulative(f"cu_seqlens_{letter}", cu_seqlens, None)
    shape, ends = (len(bounds) - 1,), bounds.diff()
    if used is not None:
        ends = indices(f"seqused_{letter}", used, shape, bounds.device).clamp(min=0).minimum(ends)
    if leftpad is not None:
        begins = indices("leftpad_k", leftpad, shape, bounds.device).clamp(min=0).minimum(ends)
        bounds, ends = bounds + pad(begins, (0, 1)), ends - begins
    return {f"cu_seqlens_{side}": running_total(ends), f"cu_seqlens_{side}_padded": bounds}


def running_total(lengths: Tensor) -> Tensor:
    return pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))


def check_out(out: object, q: Tensor, v: Tensor) -> None:
    """Before the call changes anything."""
    if out is None:
        return
    out, expected = tensor("out", out, q.device), [*q.shape[:-1], tensor("v", v).size(-1)]
    if list(out.shape) != expected or out.dtype != output_dtype(q):
        raise ValueError(
            f"out is {out.dtype} of shape {list(out.shape)}; "
            f"expected {output_dtype(q)} of {expected}"
        )


def check_caches(k: Tensor, v: Tensor, q: Tensor) -> None:
    k, v = tensor("the key cache", k, q.device), tensor("the value cache", v, q.device)
    if k.dim() != 4 or v.dim() != 4:
        raise ValueError(f"the caches have {k.dim()} and {v.dim()} axes; expected 4")
    if k.shape[:3] != v.shape[:3] or 0 in k.shape:
        raise ValueError(
            f"the caches have shapes {list(k.shape)} and {list(v.shape)}; "
            "expected them not to be empty, and to differ in head size at most"
        )
    if k.dtype != v.dtype or k.dtype not in (q.dtype, E4M3):
        raise TypeError(f"the caches are {k.dtype} and {v.dtype}; expected q's dtype, {q.dtype}")


class CacheCall(NamedTuple):
    """`te_attn.attention` in two steps, checking and running, with pages as an option."""

    operands: Operands
    options: Options

    @classmethod
    def checked(
        cls, q: Tensor, k: Tensor, v: Tensor, table: Tensor | None, **keywords: Any
    ) -> CacheCall:
        """With a table, k and v are [pages, page size, heads, d]."""
        tensors = {"query_layer": q, "key_layer": k, "value_layer": v, "page_table": table}
        for name in (
            "attention_mask",
            "cu_seqlens_q",
            "cu_seqlens_kv",
            "alibi_slopes",
            "softmax_offset",
            "cu_seqlens_q_padded",
            *_DESCALES,
        ):
            tensors[name] = keywords.pop(name, None)
        return cls(*check_only(_check_cache_call, keywords, tensors, None))

    def run(self) -> Any:
        out, lse, _ = attend_checked(self.operands, self.options)
        if not self.options.return_lse:
            return out
        return out, lse[0] if self.options.q_format == "thd" else lse


def _check_cache_call(scalars: Any, tensors: Any) -> Checked:
    checked = check_call({**scalars, "attention_type": "cross"}, tensors)
    return checked._replace(changes=())  # autocast would copy the whole cache
