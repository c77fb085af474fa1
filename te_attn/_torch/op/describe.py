"""Makes the `Problem` of a call."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from te_attn._core.operands import CAPTURED, TABLE, Inputs, Operands
from te_attn._core.options import Options
from te_attn._core.problem import Problem
from te_attn._core.score.program import ScoreFunction
from te_attn._core.selection.selector import invariant_if_possible
from te_attn._core.selection.settings import Settings
from te_attn._torch import devices
from te_attn._torch.internals import is_under_torch_func
from te_attn._torch.op import layout

# The options that a problem takes over by name, unless it works out a value of its own.
_SHARED = [name for name in Options._fields if name in Problem.__dataclass_fields__]


def describe_problem(
    operands: Operands, options: Options, needs: tuple[bool, bool], asked: Settings
) -> Problem:
    needs_grad, needs_bias_grad = needs
    inputs, others = layout.canonical(operands, options), layout.keyword_operands(operands).items()
    q, k, v, bias = inputs.q, inputs.k, inputs.v, inputs.bias
    q_rows, kv_rows = inputs.q_rows, inputs.kv_rows
    (entries, rows_q, heads, head_qk), (_, rows_kv, kv_heads, _) = q.shape, k.shape
    packed_q, packed_kv = options.q_format == "thd", options.kv_format == "thd"
    options = with_tight_bounds(inputs, options)
    seq_q = rows_q if options.max_seqlen_q is None or not packed_q else options.max_seqlen_q
    seq_kv = rows_kv if options.max_seqlen_kv is None or not packed_kv else options.max_seqlen_kv
    if inputs.page_table is not None:
        seq_kv = inputs.page_table.shape[1] * rows_kv
    if q_rows.padding is not None or kv_rows.padding is not None:
        padding = "mask"
    else:
        padding = "none" if q_rows.cu_seqlens is kv_rows.cu_seqlens is None else "cu_seqlens"
    has_diagonal = options.window != (-1, -1) or options.bias_type == "alibi"
    corners_differ = padding != "none" or seq_q != seq_kv
    is_deterministic = asked.deterministic or torch.are_deterministic_algorithms_enabled()
    text, wanted = options.score_function, options.captured_gradients
    own: dict[str, Any] = dict(  # noqa: C408
        dtype=_name(layout.output_dtype(q)),
        e4m3=layout.e4m3_inputs(operands),
        batch=len(q_rows.cu_seqlens) - 1 if packed_q else entries,
        heads=heads,
        kv_heads=kv_heads,
        head_qk=head_qk,
        head_v=v.shape[3],
        seq_q=seq_q,
        seq_kv=seq_kv,
        tokens_q=rows_q if packed_q else 0,
        tokens_kv=rows_kv if packed_kv else 0,
        layout=_layout_name(options.q_format, options.kv_format, _packing(q, k, v)),
        has_block_mask=inputs.mask_blocks is not None,
        padding=padding,
        has_gaps=q_rows.starts is not None or kv_rows.starts is not None,
        bottom_right=options.bottom_right and has_diagonal and corners_differ,
        scale=1 / math.sqrt(head_qk) if options.scale is None else options.scale,
        bias_shape=() if bias is None else tuple(bias.shape),
        bias_dtype="" if bias is None else _name(bias.dtype),
        slopes_per_sequence=inputs.slopes is not None and len(inputs.slopes) > 1,
        score_function=ScoreFunction.from_text(text) if text else None,
        has_sink=inputs.sink is not None,
        has_offsets=q_rows.offsets is not kv_rows.offsets,
        # A reentrant checkpoint first runs without gradients, and must drop as its rerun will.
        needs_grad=needs_grad or options.dropout > 0,
        needs_bias_grad=needs_bias_grad,
        captured_gradients=tuple(slot for slot in range(len(CAPTURED)) if wanted >> slot & 1),
        returns_lse=options.return_lse,
        returns_max_logit=options.return_max_logit,
        deterministic=options.deterministic or is_deterministic,
        batch_invariant=options.batch_invariant or asked.batch_invariant,
        other_operands=tuple((TABLE[name].feature, _name(x.dtype)) for name, x in others),
    )
    problem = Problem(**{name: getattr(options, name) for name in _SHARED} | own)
    if options.invariant_if_possible:
        return invariant_if_possible(problem, devices.describe(q.device), asked)
    return problem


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


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _packing(q: Tensor, k: Tensor, v: Tensor) -> str:
    """How the tensors interleave in memory, as TE's layout names end: "3hd", "h2d" and so on."""
    step = int(v.storage_offset() - k.storage_offset())
    if step <= 0 or k.stride() != v.stride() or is_under_torch_func():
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
