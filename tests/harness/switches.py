"""Targets on which every call is `precise`, or `batch_invariant`."""

from dataclasses import replace


def precise(target):
    return replace(target, variables={**target.variables, "TE_ATTN_PRECISE": "1"})


def batch_invariant(target):
    return replace(target, variables={**target.variables, "TE_ATTN_BATCH_INVARIANT": "1"})


def centres_keys(target):
    """Whether dq is corrected for the rounding of dS, which only the GPU's flash kernels round."""
    return target.is_gpu and target.backend == "flash" and "TE_ATTN_PRECISE" in target.variables
