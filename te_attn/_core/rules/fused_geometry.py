"""How a problem is put to cuDNN: the plan's sizes and options, and which guards it needs."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

from te_attn._core.problem import MOST_DECODED_ROWS, Problem

TILE = 128  # cuDNN's backward mishandles a partial tile unless it is given the lengths
LONGEST_GRID_AXIS = 65535  # the batch and the heads are axes of cuDNN's launch grid


class GraphOptions(NamedTuple):
    """`Options` in csrc/fused/plan.h."""

    scale: float
    softcap: float
    dropout: float
    window_left: int
    window_right: int
    bottom_right: bool
    custom_scores: bool
    deterministic: bool
    tokens_q: int = 0
    tokens_kv: int = 0


class Geometry(NamedTuple):
    """What problems that share a plan have in common. Sizes may exceed a problem's own."""

    dtype: str
    batch: int
    heads: int
    kv_heads: int
    seq_q: int
    seq_kv: int
    head_qk: int
    head_v: int
    ragged: bool  # sequences are found by offsets, and nothing between them is read
    has_lengths: bool
    options: GraphOptions


def bucket(size: int, smallest: int) -> int:
    """Round up to a power of two, so that changing sizes share a plan."""
    return max(smallest, 1 << (size - 1).bit_length())


def aligned_keys(keys: int) -> int:
    """How many keys make a row of a bias end on a multiple of 16 bytes."""
    return -(-keys // 8) * 8


def has_ragged_kernels(arch: int) -> bool:
    """Elsewhere cuDNN's backward needs a workspace of batch times the longest sequence."""
    return 90 <= arch < 120


def is_packed(problem: Problem) -> bool:
    return "thd" in problem.features


def pads_packed_gradients(problem: Problem) -> bool:
    """Whether the frontend ignores the count of tokens, and makes room for the longest of each."""
    is_odd = problem.head_qk % 16 != 0 or problem.head_v % 16 != 0
    return is_odd and problem.needs_grad and is_packed(problem)


def has_bias_operand(problem: Problem) -> bool:
    """Masks given as tensors reach cuDNN as a bias of -inf, which keeps every row's position."""
    return problem.has_bias_tensor or problem.mask_type == "arbitrary" or problem.padding == "mask"


def is_decoding(problem: Problem) -> bool:
    """Whether the next call is likely to bring a few more keys."""
    few_queries = problem.seq_q == 1 or problem.seq_q <= min(MOST_DECODED_ROWS, problem.seq_kv - 1)
    return few_queries and not problem.needs_grad


def window_of(problem: Problem) -> tuple[int, int]:
    """The window without bounds that hide nothing."""
    left, right = problem.window
    reach = problem.seq_q + problem.seq_kv
    only_last_query = problem.bottom_right and problem.seq_q == 1
    return (-1 if left >= reach else left, -1 if right >= reach or only_last_query else right)


def aligns_bottom_right(problem: Problem) -> bool:
    """Whether aligning at the bottom right differs from aligning at the top left."""
    uses_distance = window_of(problem) != (-1, -1) or problem.bias_type == "alibi"
    same_ends = problem.padding == "none" and problem.seq_q == problem.seq_kv
    return problem.bottom_right and uses_distance and not same_ends


def needs_custom_scores(problem: Problem) -> bool:
    """Whether the frontend's ready-made masks fall short."""
    shifted = aligns_bottom_right(problem) and (has_bias_operand(problem) or problem.dropout > 0)
    return shifted or problem.bias_type == "alibi" or problem.softcap > 0


def may_have_dead_rows(problem: Problem) -> bool:
    """Whether a row may be padding, or have no row of the other side in its window."""
    lopsided = window_of(problem) != (-1, -1) and problem.seq_q != problem.seq_kv
    return problem.padding != "none" or lopsided


def _options(problem: Problem, ragged: bool, backward: bool) -> GraphOptions:
    options = GraphOptions(
        problem.scale,
        problem.softcap,
        problem.dropout,
        *window_of(problem),
        bottom_right=aligns_bottom_right(problem),
        custom_scores=needs_custom_scores(problem),
        deterministic=backward and problem.deterministic,
    )
    if not (ragged and backward):
        return options
    return options._replace(
        tokens_q=_token_bucket(problem.tokens_q or problem.batch * problem.seq_q),
        tokens_kv=_token_bucket(problem.tokens_kv or problem.batch * problem.seq_kv),
    )


def _token_bucket(tokens: int) -> int:
    """The workspace grows with this, so large counts are rounded less."""
    step = min(bucket(tokens, 1024), 32768)
    return -(-tokens // step) * step


def _is_ragged(problem: Problem, arch: int) -> bool:
    """A padded bshd batch is a packed one with gaps, and as that needs no cleaned copy."""
    if is_packed(problem):
        return True
    grows = is_decoding(problem) and problem.seq_kv != bucket(problem.seq_kv, TILE)
    return (
        (problem.padding == "cu_seqlens" or grows)
        and problem.kv_format == "bshd"
        and (problem.q_format == "bshd" or problem.seq_q == 1)
        and has_ragged_kernels(arch)
        and not has_bias_operand(problem)
    )


@lru_cache(maxsize=1024)
def geometry_of(problem: Problem, arch: int, backward: bool) -> Geometry:
    ragged, decoding = _is_ragged(problem, arch), is_decoding(problem)
    batch, seq_q, seq_kv = problem.batch, problem.seq_q, problem.seq_kv
    if is_packed(problem):
        batch = min(bucket(batch, 8), LONGEST_GRID_AXIS)
    if ragged:  # even one query, for which cuDNN skips the statistics of some grouped heads
        seq_q = bucket(seq_q, TILE)
    if ragged or decoding:
        seq_kv = bucket(seq_kv, TILE)
    elif problem.needs_bias_grad or (problem.has_bias_tensor and problem.dropout):
        # The gradient's rows must be contiguous, and dropout's pattern depends on the plan's size.
        seq_kv = aligned_keys(seq_kv)
    partial_tile = problem.seq_q % TILE != 0 or problem.seq_kv % TILE != 0
    inexact = seq_kv != problem.seq_kv if decoding else partial_tile
    has_lengths = ragged or inexact or may_have_dead_rows(problem) or aligns_bottom_right(problem)
    return Geometry(
        problem.dtype,
        batch,
        problem.heads,
        problem.kv_heads,
        seq_q,
        seq_kv,
        problem.head_qk,
        problem.head_v,
        ragged,
        has_lengths,
        _options(problem, ragged, backward),
    )
