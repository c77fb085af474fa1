"""Restates flash-attn's arguments as te_attn's."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from te_attn._arguments.inputs import read_inputs
from te_attn._arguments.options import read_options
from te_attn._arguments.qkv import read_qkv
from te_attn._arguments.scalars import tensor
from te_attn._backends.base import Inputs
from te_attn._ops import Options, attend_stored
from te_attn.integrations._band import CAUSAL, Band
from te_attn.integrations._scalars import flag, number

_LARGEST_INDEX = 2**31 - 1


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


def as_flash_attn_lse(lse: Tensor) -> Tensor:
    return lse.masked_fill(lse == -math.inf, math.inf)


def indices(name: str, value: object, shape: tuple[int, ...], device: torch.device) -> Tensor:
    """A checked int32 tensor. -1 in `shape` allows any size."""
    checked = tensor(name, value, device)
    if checked.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} is {checked.dtype}; expected torch.int32 or torch.int64")
    sizes = zip(checked.shape, shape, strict=True)
    if checked.dim() != len(shape) or any(wanted not in (-1, size) for size, wanted in sizes):
        expected = ", ".join("any" if size == -1 else str(size) for size in shape)
        raise ValueError(f"{name} has shape {list(checked.shape)}; expected [{expected}]")
    if checked.dtype == torch.int64:  # a value that wrapped around could look right
        checked = checked.clamp(-1, _LARGEST_INDEX)
    return checked.int().contiguous()


def check_caches(k: Tensor, v: Tensor, q: Tensor) -> None:
    k, v = tensor("the key cache", k, q.device), tensor("the value cache", v, q.device)
    if k.dim() != 4 or v.dim() != 4:
        raise ValueError(f"the caches have {k.dim()} and {v.dim()} axes; expected 4")
    if k.shape[:3] != v.shape[:3] or 0 in k.shape:
        raise ValueError(
            f"the caches have shapes {list(k.shape)} and {list(v.shape)}; "
            "expected them not to be empty, and to differ in head size at most"
        )
    if not k.dtype == v.dtype == q.dtype:
        raise TypeError(f"the caches are {k.dtype} and {v.dtype}; expected q's dtype, {q.dtype}")


class CacheCall(NamedTuple):
    """`te_attn.attention` in two steps, checking and running, with pages as an option."""

    inputs: Inputs
    options: Options

    @classmethod
    def checked(
        cls, q: Tensor, k: Tensor, v: Tensor, table: Tensor | None, **keywords: Any
    ) -> CacheCall:
        """With a table, k and v are [pages, page size, heads, d]."""
        options = read_options(
            keywords["qkv_format"],
            keywords["attn_mask_type"],
            keywords["window_size"],
            keywords["bottom_right_diagonal"],
            keywords["core_attention_bias_type"],
            keywords.get("attention_dropout", 0.0),
            keywords["softmax_scale"],
            keywords["softcap"],
            keywords["return_lse"],
            False,
            False,
            None,
        )
        plain = [k, v]
        if table is not None:
            # For the checks, one repeated token takes the shape that unpaged caches would have.
            capacity = table.size(1) * k.size(1)
            rows = (capacity,) if options.q_format == "thd" else (len(q), capacity)
            plain = [cache[0, 0].expand(*rows, -1, -1) for cache in plain]
        *_, sizes, options = read_qkv(q, plain[0], plain[1], None, None, -3, options)
        inputs, options = read_inputs(
            (q, k, v),
            sizes,
            options,
            attention_mask=keywords.get("attention_mask"),
            is_self=False,
            lengths=(keywords.get("cu_seqlens_q"), keywords.get("cu_seqlens_kv"), None, None),
            max_seqlens=(keywords.get("max_seqlen_q"), None),
            bias=None,
            slopes=keywords["alibi_slopes"],
            sink=None,
        )
        if table is None:
            return cls(inputs, options)
        return cls(inputs._replace(page_table=table), options._replace(kv_format="paged"))

    def run(self) -> Any:
        out, lse, _ = attend_stored(self.inputs, self.options)
        if not self.options.return_lse:
            return out
        return out, lse[0] if self.options.q_format == "thd" else lse
