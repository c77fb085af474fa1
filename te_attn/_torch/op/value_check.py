"""TE_ATTN_CHECK=1: reads the lengths back from the device, and says what is wrong with them."""

from __future__ import annotations

from itertools import pairwise

import torch
from torch import Tensor

from te_attn._core.operands import Inputs, Rows
from te_attn._core.problem import Problem


def check_values(problem: Problem, inputs: Inputs) -> None:
    if inputs.q.is_cuda and torch.cuda.is_current_stream_capturing():
        return
    tokens_q = problem.tokens_q if problem.q_format == "thd" else None
    tokens_kv = problem.tokens_kv if problem.kv_format == "thd" else None
    _check_side("q", inputs.q_rows, problem.seq_q, tokens_q)
    _check_side("kv", inputs.kv_rows, problem.seq_kv, tokens_kv)


def _check_side(side: str, rows: Rows, longest: int, tokens: int | None) -> None:
    if rows.cu_seqlens is None:
        return
    name = f"cu_seqlens_{side}"
    lengths = read_lengths(name, rows.cu_seqlens, tokens)
    limit = "the tensor's length" if tokens is None else f"max_seqlen_{side}"
    if max(lengths, default=0) > longest:
        raise ValueError(f"{name} holds a sequence of {max(lengths)} tokens; {limit} is {longest}")
    if rows.starts is None:
        return
    slots = read_lengths(f"{name}_padded", rows.starts, tokens)
    for index, (length, slot) in enumerate(zip(lengths, slots, strict=True)):
        if length > slot:
            raise ValueError(
                f"{name} gives sequence {index} {length} tokens; "
                f"expected at most the {slot} that {name}_padded leaves for it"
            )


def read_lengths(name: str, cumulative: Tensor, tokens: int | None = None) -> list[int]:
    values = cumulative.tolist()
    if values[0] != 0:
        raise ValueError(f"{name} starts at {values[0]}; expected 0")
    for before, after in pairwise(values):
        if after < before:
            raise ValueError(f"{name} falls from {before} to {after}; expected a running total")
    if tokens is not None and values[-1] > tokens:
        raise ValueError(f"{name} ends at {values[-1]}; expected at most the {tokens} rows given")
    return [after - before for before, after in pairwise(values)]
