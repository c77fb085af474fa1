"""Chooses among the GPU flash kernels' algorithms, from plain data."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from typing import NamedTuple

from te_attn._core.device import Device
from te_attn._core.problem import Problem

_TILE = 128  # rows
_SHORT_TILE = 64  # rows of the largest kernel for short sequences
_WIDEST_WHOLE_HEAD = 256  # wider ones, like float32, have the two passes of the sliced kernels
_CACHE_BYTES = 9 << 20  # of the queries' side that one block may stream and still find in L2
_LARGE_SUMS_BYTES = 96 << 20
_SMALL_SUMS_BYTES = 9 << 20  # they cost less than waiting for a second pass's kernel
# These cost a block as much time as streaming so many queries.
_WORK_COST = 256  # starting and finishing a work
_SUMS_COST = 8  # clearing and rounding float32 sums, for each tile of keys in the call
_ADDING_COST = 1  # adding one more part to a tile's sums
_SHORT_SEQUENCE, _SHORT_SCRATCH_BYTES = 32768, 2 << 30
_PART_COST = 4  # of writing and summing one tile of a part of a bias gradient, in contributors
SWITCH_CHOICES = {
    "TE_ATTN_FLASH_FAMILY": ("sm80", "sm90"),
    "TE_ATTN_FLASH_SHARED_KB": ("99", "163", "227"),
    "TE_ATTN_FLASH_BACKWARD": ("one_pass", "two_pass"),
}


class Switches(NamedTuple):
    """The environment's overrides, for testing and measuring. Empty means unset."""

    family: str = ""
    shared_kb: str = ""
    backward: str = ""


class Plan(NamedTuple):
    uses_sm90: bool
    shared_limit: int
    long_rows: bool
    one_pass: bool
    key_parts: int  # blocks that share a tile of keys in the backward: by query head, then by query
    bias_parts: tuple[int, int]  # the batches and heads of the bias gradient that the kernel writes


def read_switches() -> Switches:
    return Switches._make(os.environ.get(name, "") for name in SWITCH_CHOICES)


def plan(problem: Problem, device: Device, switches: Switches) -> Plan:
    family, shared_kb, backward = _checked(switches)
    uses_sm90 = "flash_sm90" in device.built and family != "sm80"
    if family == "sm90" and not uses_sm90:
        raise ValueError(f"TE_ATTN_FLASH_FAMILY is 'sm90', which is not built for {device}")
    is_sliced = (
        problem.dtype == "float32" or max(problem.head_qk, problem.head_v) > _WIDEST_WHOLE_HEAD
    )
    if not family and not is_sliced and _is_short(problem, device):
        uses_sm90 = False
    shared_limit = device.shared_memory
    if shared_kb and not uses_sm90:
        shared_limit = min(shared_limit, 1024 * int(shared_kb))
    one_pass = backward == "one_pass" if backward else _one_pass_pays(problem, uses_sm90)
    one_pass &= not problem.deterministic and not is_sliced
    long_rows = keys_per_query(problem) >= 1024
    key_parts = _key_parts(problem, device, one_pass)
    bias_parts = _bias_parts(problem, device, uses_sm90 and not is_sliced)
    return Plan(uses_sm90, shared_limit, long_rows, one_pass, key_parts, bias_parts)


def _checked(switches: Switches) -> list[str]:
    values = [value.strip().lower() for value in switches]
    for (name, choices), value in zip(SWITCH_CHOICES.items(), values, strict=True):
        if value and value not in choices:
            raise ValueError(f"{name} is {value!r}; expected one of {', '.join(choices)}")
    return values


def keys_per_query(problem: Problem) -> float:
    """An estimate, since lengths are on the device."""
    keys: float = problem.seq_kv
    if problem.kv_format == "thd":  # long sequences hold more than their share of the queries
        keys = min(keys, 2 * problem.tokens_kv / problem.batch)
    left, right = problem.window
    before = keys / 2 if left < 0 else min(left, keys / 2)
    after = keys / 2 if right < 0 else min(right, keys / 2)
    return before + after


def _is_short(problem: Problem, device: Device) -> bool:
    """Whether one small block can take each key head whole, and there are enough to go round."""
    fits = max(problem.seq_q, problem.seq_kv) <= _SHORT_TILE
    fits &= max(problem.head_qk, problem.head_v) <= 128
    is_packed = "thd" in (problem.q_format, problem.kv_format)
    are_many = problem.batch * problem.kv_heads >= device.multiprocessors
    return fits and not is_packed and (are_many or problem.heads <= 4 * problem.kv_heads)


def _one_pass_pays(problem: Problem, uses_sm90: bool) -> bool:
    """It saves two of seven products and one softmax, and pays for a float32 copy of dq."""
    head = max(problem.head_qk, problem.head_v)
    sums_bytes = 4 * _queries(problem) * head
    fewest_keys: float = 384
    if uses_sm90 and sums_bytes <= _SMALL_SUMS_BYTES:
        fewest_keys = _TILE
    elif uses_sm90:
        # The larger the call, the less of that copy stays in L2, and the less a launch counts.
        size = min(sums_bytes / _LARGE_SUMS_BYTES, 1)
        fewest_keys = (470 if head <= 48 else 750) * size ** (1 / 3)
        fewest_keys /= 1 + _feature_cost(problem) * 64 / max(head, 48)
        if 1 < _parts_for_cache(problem) == problem.heads // problem.kv_heads:
            fewest_keys *= 1.4  # every query head then adds to float32 copies of dk and dv as well
    return keys_per_query(problem) >= fewest_keys and _one_pass_fits(problem)


def _feature_cost(problem: Problem) -> float:
    """How much more one pass saves than with no feature, as a fraction, at head size 64."""
    if problem.dropout or problem.softcap or problem.bias_shape:
        return 1.2
    has_mask = problem.mask_type == "arbitrary" or problem.padding == "mask"
    return 0.45 if has_mask or problem.bias_type == "alibi" or problem.score_function else 0


def _one_pass_fits(problem: Problem) -> bool:
    """On long sequences, training must take no more than twice the bytes of its own tensors."""
    queries = _queries(problem)
    kv_bytes = 2 * _keys(problem) * problem.kv_heads * (problem.head_qk + problem.head_v)
    scratch = 4 * queries * problem.head_qk + (2 * kv_bytes if _parts_for_cache(problem) > 1 else 0)
    is_small = problem.seq_kv <= _SHORT_SEQUENCE and scratch <= _SHORT_SCRATCH_BYTES
    return is_small or scratch <= 3 * queries * problem.head_qk + 2 * kv_bytes


def _queries(problem: Problem) -> int:
    return (problem.tokens_q or problem.batch * problem.seq_q) * problem.heads


def _keys(problem: Problem) -> int:
    return problem.tokens_kv or problem.batch * problem.seq_kv


def _fewest_parts(problem: Problem, suffice: Callable[[int], bool]) -> int:
    group = problem.heads // problem.kv_heads
    return next((n for n in range(1, group) if group % n == 0 and suffice(n)), group)


def _parts_for_cache(problem: Problem) -> int:
    """Additions to dq that miss the L2 cache make the one-pass backward half as slow again."""
    rows = min(problem.seq_q, 2 * keys_per_query(problem))  # that see one key
    group_bytes = problem.heads // problem.kv_heads * rows * 8 * problem.head_qk
    return _fewest_parts(problem, lambda parts: group_bytes <= parts * _CACHE_BYTES)


def _query_splits(problem: Problem, device: Device, works: int, one_pass: bool) -> int:
    """How many blocks share the queries of one head that see a tile of keys."""
    is_causal = problem.window[1] >= 0
    # A group of heads that is shared among blocks has the sums anyway.
    summed_keys = _keys(problem) * problem.heads if problem.heads == problem.kv_heads else 0

    def cost(splits: int) -> float:
        waves, queries = works * splits / device.multiprocessors, problem.seq_q / splits
        if is_causal:  # works of many lengths fill each other's gaps
            streaming = max(queries + _WORK_COST, waves * (queries / 2 + _WORK_COST))
        else:
            streaming = math.ceil(waves) * (queries + _WORK_COST)
        adding = (splits - 1) * _ADDING_COST * works
        return streaming + adding + (splits > 1) * _SUMS_COST * summed_keys / _TILE

    fewest_queries = 256 if one_pass else 512  # for which a split repays its start
    most = min(2 * device.multiprocessors // works, problem.seq_q // fewest_queries)
    return min(range(1, most + 1), key=cost, default=1)


def _key_parts(problem: Problem, device: Device, one_pass: bool) -> int:
    if _is_short(problem, device):
        return 1
    tiles = problem.kv_heads * max(math.ceil(_keys(problem) / _TILE), problem.batch)
    works = max(tiles * problem.heads // problem.kv_heads, 1)
    has_kernel = one_pass and max(problem.head_qk, problem.head_v) <= 128
    splits = _query_splits(problem, device, works, has_kernel)
    if splits > 1:
        return splits * problem.heads // problem.kv_heads
    for_balance = _fewest_parts(problem, lambda parts: tiles * parts >= 3 * device.multiprocessors)
    return max(for_balance, _parts_for_cache(problem) if has_kernel else 1)


def _bias_parts(problem: Problem, device: Device, uses_sm90: bool) -> tuple[int, int]:
    """A small bias has too few tiles to fill a GPU, so blocks share its broadcast axes."""
    if not problem.bias_shape:
        return 1, 1
    batches, heads, queries, keys = problem.bias_shape
    if 1 in (queries, keys):
        return problem.batch, problem.heads
    blocks_per_multiprocessor = 1 if uses_sm90 else 2
    row_tiles = math.ceil(queries * blocks_per_multiprocessor / _TILE)
    tiles = max(row_tiles * math.ceil(keys / _TILE), 1)
    if not uses_sm90 and max(queries, keys) <= _SHORT_TILE:
        if max(queries, keys) <= _SHORT_TILE // 2:  # a smaller tile, so more blocks fit
            blocks_per_multiprocessor = 6 if problem.head_qk <= 64 else 3
        else:
            blocks_per_multiprocessor = 3 if problem.head_qk <= 32 else 2
    at_once = blocks_per_multiprocessor * device.multiprocessors

    def cost(parts: tuple[int, int]) -> int:
        contributors = math.ceil(problem.batch / parts[0]) * math.ceil(problem.heads / parts[1])
        return math.ceil(tiles * math.prod(parts) / at_once) * (contributors + _PART_COST)

    most = max(3 * at_once // tiles, 1)
    choices = [(n, heads) for n in range(batches, min(problem.batch, most // heads) + 1)]
    choices += [
        (problem.batch, n) for n in range(heads, min(problem.heads, most // problem.batch) + 1)
    ]
    return min([(batches, heads), *choices], key=cost)
