"""What a problem's speed depends on."""

from __future__ import annotations

from typing import NamedTuple

from te_attn._core.problem import MOST_DECODED_ROWS, Problem

_TILE = 128


class Traits(NamedTuple):
    head: int  # the larger head size
    keys: int  # of one sequence
    rows: int  # queries of all sequences and heads
    features: tuple[str, ...]

    @property
    def extras(self) -> list[str]:
        """The features beyond full or causal attention."""
        return [feature for feature in self.features if feature != "causal"]

    @classmethod
    def of(cls, problem: Problem) -> Traits:
        is_padded = problem.padding != "none"
        present = {
            "causal": problem.window[1] == 0,
            "window": problem.window[0] >= 0,
            "gqa": problem.heads != problem.kv_heads,
            "thd": problem.q_format == "thd",
            "padded-bshd": is_padded and problem.q_format == "bshd",
            "padded-sbhd": is_padded and problem.q_format == "sbhd",
            "partial-tile": not is_padded and bool(problem.seq_q % _TILE or problem.seq_kv % _TILE),
            "fewer-queries": 2 * problem.seq_q <= problem.seq_kv,
            "narrow-values": problem.head_v <= 128 < problem.head_qk <= 192,
            "mask": problem.mask_type == "arbitrary",
            _bias_kind(problem): problem.has_bias_tensor,
            "alibi": problem.bias_type == "alibi",
            "softcap": problem.softcap > 0,
            "sink": problem.has_sink,
            "dropout": problem.dropout > 0,
            "deterministic": problem.deterministic and problem.needs_grad,
        }
        return cls(
            head=max(problem.head_qk, problem.head_v),
            keys=problem.seq_kv,
            rows=(problem.tokens_q or problem.batch * problem.seq_q) * problem.heads,
            features=tuple(name for name, is_present in present.items() if is_present),
        )


def _bias_kind(problem: Problem) -> str:
    """Flash is slower on float32, and fused is faster on one row for all queries."""
    is_wide = problem.bias_dtype != problem.dtype
    by_key = problem.bias_shape[2:3] == (1,) and problem.seq_q > 1
    return "float32-" * is_wide + "key-" * by_key + "bias"


def count_scores(problem: Problem) -> int:
    """At most this many, whatever the mask and the lengths."""
    return (problem.tokens_q or problem.batch * problem.seq_q) * problem.heads * problem.seq_kv


def has_changing_lengths(problem: Problem) -> bool:
    """Whether the next call is likely to have other sizes: decoding, or a batch padded to fit.

    Packed batches change too, but the fused backend rounds their sizes up to share plans.
    """
    few_queries = problem.seq_q <= MOST_DECODED_ROWS and problem.seq_q < problem.seq_kv
    is_decoding = problem.kv_format == "paged" or (few_queries and not problem.needs_grad)
    return is_decoding or problem.padding == "mask"
