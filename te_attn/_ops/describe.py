"""Makes the `Problem` of a call."""

from __future__ import annotations

import math
from functools import lru_cache

import torch
from torch import Tensor

from te_attn._backends.base import Inputs
from te_attn._options import Options
from te_attn._problem import Problem
from te_attn._selection import Settings, current_settings


def describe_problem(
    inputs: Inputs,
    options: Options,
    needs_grad: bool = False,
    needs_bias_grad: bool = False,
    settings: Settings | None = None,
) -> Problem:
    """The problem of canonical inputs. Equal calls get the very same object."""
    q, k, v, q_rows, kv_rows, bias = inputs[:6]
    lengths = q_rows.cu_seqlens
    if q_rows.padding is not None or kv_rows.padding is not None:
        padding = "mask"
    else:
        padding = "none" if lengths is None and kv_rows.cu_seqlens is None else "cu_seqlens"
    return _problem(
        options if lengths is None else with_tight_bounds(inputs, options),
        q.dtype,
        (q.shape, k.shape, v.shape),
        _packing(q, k, v),
        len(lengths) - 1 if lengths is not None and options.q_format == "thd" else None,
        None if inputs.page_table is None else inputs.page_table.shape[1],
        None if bias is None else (bias.shape, bias.dtype),
        padding,
        has_gaps=q_rows.starts is not None or kv_rows.starts is not None,
        has_offsets=q_rows.offsets is not kv_rows.offsets,
        has_sink=inputs.sink is not None,
        slopes_per_sequence=inputs.slopes is not None and len(inputs.slopes) > 1,
        needs_grad=needs_grad,
        needs_bias_grad=needs_bias_grad,
        deterministic=(settings or current_settings()).deterministic
        or torch.are_deterministic_algorithms_enabled(),
    )


def with_tight_bounds(inputs: Inputs, options: Options) -> Options:
    """No packed sequence is longer than its buffer. A bias or a mask keeps its own extent."""

    def bound(promised: int | None, buffer: Tensor, axis: int) -> int | None:
        per_score = (inputs.bias, inputs.mask)
        if promised is None or any(x is not None and x.shape[axis] != 1 for x in per_score):
            return promised
        return min(promised, buffer.shape[1])

    return options._replace(
        max_seqlen_q=bound(options.max_seqlen_q, inputs.q, 2),
        max_seqlen_kv=bound(options.max_seqlen_kv, inputs.k, 3),
    )


@lru_cache(maxsize=1024)
def _problem(
    options: Options,
    dtype: torch.dtype,
    shapes: tuple[torch.Size, torch.Size, torch.Size],
    packing: str,
    packed_sequences: int | None,
    pages_per_sequence: int | None,
    bias: tuple[torch.Size, torch.dtype] | None,
    padding: str,
    *,
    needs_grad: bool,
    deterministic: bool,
    **flags: bool,
) -> Problem:
    (entries, rows_q, heads, head_qk), (_, rows_kv, kv_heads, _), (*_, head_v) = shapes
    packed_q, packed_kv = options.q_format == "thd", options.kv_format == "thd"
    seq_q = _longest(rows_q, options.max_seqlen_q) if packed_q else rows_q
    seq_kv = _longest(rows_kv, options.max_seqlen_kv) if packed_kv else rows_kv
    if pages_per_sequence is not None:
        seq_kv = pages_per_sequence * rows_kv
    is_alibi = options.bias_type == "alibi"
    has_diagonal = options.window != (-1, -1) or is_alibi
    corners_differ = padding != "none" or seq_q != seq_kv
    return Problem(
        dtype=_name(dtype),
        batch=entries if packed_sequences is None else packed_sequences,
        heads=heads,
        kv_heads=kv_heads,
        head_qk=head_qk,
        head_v=head_v,
        seq_q=seq_q,
        seq_kv=seq_kv,
        tokens_q=rows_q if packed_q else 0,
        tokens_kv=rows_kv if packed_kv else 0,
        q_format=options.q_format,
        kv_format=options.kv_format,
        layout=_layout_name(options.q_format, options.kv_format, packing),
        mask_type=options.mask_type,
        padding=padding,
        window=options.window,
        bottom_right=options.bottom_right and has_diagonal and corners_differ,
        scale=1 / math.sqrt(head_qk) if options.scale is None else options.scale,
        softcap=options.softcap,
        bias_type=options.bias_type,
        bias_shape=tuple(bias[0]) if bias else (),
        bias_dtype=_name(bias[1]) if bias else "",
        dropout=options.dropout,
        head_offset=options.head_offset,
        batch_offset=options.batch_offset,
        # A reentrant checkpoint first runs without gradients, and must drop as its rerun will.
        needs_grad=needs_grad or options.dropout > 0,
        returns_lse=options.return_lse,
        returns_max_logit=options.return_max_logit,
        deterministic=deterministic or options.deterministic,
        **flags,  # type: ignore[arg-type]
    )


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _longest(tokens: int, promised: int | None) -> int:
    return tokens if promised is None else promised


def _packing(q: Tensor, k: Tensor, v: Tensor) -> str:
    """How the tensors interleave in memory, as TE's layout names end: "3hd", "h2d" and so on."""
    step = int(v.storage_offset() - k.storage_offset())
    if step <= 0 or k.stride() != v.stride() or torch._C._are_functorch_transforms_active():
        return ""
    step_in_bytes = step * k.element_size()
    if v.data_ptr() - k.data_ptr() != step_in_bytes:
        return ""
    count = 3 if k.data_ptr() - q.data_ptr() == step_in_bytes and q.shape == k.shape else 2
    _, _, heads, head_size = k.shape
    return {head_size: f"h{count}d", heads * head_size: f"{count}hd"}.get(step, "")


def _layout_name(q_format: str, kv_format: str, packing: str) -> str:
    if kv_format == "paged":
        return f"paged_kv_{q_format}_bshd_bshd"
    if not packing:
        return f"{q_format}_{kv_format}_{kv_format}"
    packed = kv_format.removesuffix("hd") + packing
    return packed if "3" in packing else f"{q_format}_{packed}"
