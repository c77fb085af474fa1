"""Compares rows of results bit for bit."""

import pytest
import torch

# Changes to a causal case, under which it stays causal.
FEATURES = {
    "plain": {},
    "window": {"window": (150, 0), "softmax_type": "learnable"},
    "softcap": {"softcap": 20.0},
    "alibi": {"bias_type": "alibi"},
    "bias": {"bias_type": "post_scale_bias", "bias_axes": "b1qk", "bias_grad": False},
    "mask": {"mask_type": "arbitrary", "mask_axes": "b1qk", "window": (None, 0)},
}
each_feature = pytest.mark.parametrize("feature", FEATURES)


def rows_of(results, entry, rows):
    found = {"out": results["out"][entry, rows]}
    return found | ({"lse": results["lse"][entry, :, rows]} if "lse" in results else {})


def assert_same_bits(actual, expected, context=""):
    for name, found in actual.items():
        assert torch.equal(found, expected[name]), (
            f"{int((found != expected[name]).sum())} of {found.numel()} elements of {name} differ: "
            f"{context}"
        )
