"""Chooses among the GPU flash kernels' algorithms, from plain data."""

from __future__ import annotations

import os
from typing import NamedTuple

from te_attn._device import Device
from te_attn._problem import Problem

_KEY_TILE = 128
# The one-pass backward saves two of seven products, and pays for a float32 copy of dq. Rows must
# see about this many keys before that is a gain.
_ONE_PASS_KEYS = 768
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
    one_pass: bool
    key_parts: int  # how many blocks share the query heads of one key head, in the backward


def read_switches() -> Switches:
    return Switches._make(os.environ.get(name, "") for name in SWITCH_CHOICES)


def plan(problem: Problem, device: Device, switches: Switches) -> Plan:
    family, shared_kb, backward = _checked(switches)
    uses_sm90 = "flash_sm90" in device.built and family != "sm80"
    if family == "sm90" and not uses_sm90:
        raise ValueError(f"TE_ATTN_FLASH_FAMILY is 'sm90', which is not built for {device}")
    shared_limit = device.shared_memory
    if shared_kb and not uses_sm90:
        shared_limit = min(shared_limit, 1024 * int(shared_kb))
    one_pass = backward == "one_pass" if backward else _keys_per_query(problem) >= _ONE_PASS_KEYS
    return Plan(
        uses_sm90, shared_limit, one_pass and not problem.deterministic, _key_parts(problem, device)
    )


def _checked(switches: Switches) -> list[str]:
    values = [value.strip().lower() for value in switches]
    for (name, choices), value in zip(SWITCH_CHOICES.items(), values, strict=True):
        if value and value not in choices:
            raise ValueError(f"{name} is {value!r}; expected one of {', '.join(choices)}")
    return values


def _keys_per_query(problem: Problem) -> float:
    """An estimate, since lengths are on the device."""
    keys: float = problem.seq_kv
    if problem.kv_format == "thd":  # long sequences hold more than their share of the queries
        keys = min(keys, 3 * problem.tokens_kv / problem.batch)
    left, right = problem.window
    before = keys / 2 if left < 0 else min(left, keys / 2)
    after = keys / 2 if right < 0 else min(right, keys / 2)
    return before + after


def _key_parts(problem: Problem, device: Device) -> int:
    """The fewest that give every multiprocessor a few tiles."""
    group = problem.heads // problem.kv_heads
    if "DEV_PARTS" in os.environ:
        return int(os.environ["DEV_PARTS"])
    keys = problem.tokens_kv or problem.batch * problem.seq_kv
    tiles = problem.kv_heads * max(keys // _KEY_TILE, problem.batch)
    divisors = (parts for parts in range(1, group) if group % parts == 0)
    return next((parts for parts in divisors if tiles * parts >= 3 * device.multiprocessors), group)
