"""What a problem's speed depends on, coarsely enough that similar problems share it."""

from __future__ import annotations

import math
from typing import NamedTuple

from te_attn._problem import Problem

_MOST_DECODED_ROWS = 16
# How far apart a feature sets two problems, where a doubling of the length counts as 1.
_MINOR_FEATURES = {"causal": 1.0, "gqa": 1.0, "deterministic": 2.0}
_MAJOR_FEATURE = 6.0


class Traits(NamedTuple):
    head: int  # the larger head size
    keys: int  # of one sequence; this and `rows` are rounded up to a power of two
    rows: int  # queries of all sequences and heads
    features: tuple[str, ...]

    @classmethod
    def of(cls, problem: Problem) -> Traits:
        present = {
            "causal": problem.window[1] == 0,
            "window": problem.window[0] >= 0,
            "gqa": problem.heads != problem.kv_heads,
            "thd": problem.q_format == "thd",
            "padding": problem.padding != "none",
            "mask": problem.mask_type == "arbitrary",
            "bias": problem.has_bias_tensor,
            "alibi": problem.bias_type == "alibi",
            "softcap": problem.softcap > 0,
            "sink": problem.has_sink,
            "dropout": problem.dropout > 0,
            "deterministic": problem.deterministic and problem.needs_grad,
        }
        queries = problem.tokens_q or problem.batch * problem.seq_q
        return cls(
            head=max(problem.head_qk, problem.head_v),
            keys=power_of_two(problem.seq_kv),
            rows=power_of_two(queries * problem.heads),
            features=tuple(name for name, is_present in present.items() if is_present),
        )

    def distance(self, other: Traits) -> float:
        differing = set(self.features) ^ set(other.features)
        return (
            3 * abs(math.log2(self.head / other.head))
            + abs(math.log2(self.keys / other.keys))
            + abs(math.log2(self.rows / other.rows)) / 2
            + sum(_MINOR_FEATURES.get(feature, _MAJOR_FEATURE) for feature in differing)
        )


def power_of_two(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def has_changing_lengths(problem: Problem) -> bool:
    """Whether the next call is likely to have other sizes: decoding, or a batch padded to fit.

    Packed batches change too, but the fused backend rounds their sizes up to share plans.
    """
    few_queries = problem.seq_q <= _MOST_DECODED_ROWS and problem.seq_q < problem.seq_kv
    is_decoding = problem.kv_format == "paged" or (few_queries and not problem.needs_grad)
    return is_decoding or problem.padding == "mask"
