"""The unfused backend takes every shape and dtype, empty problems included."""

from te_attn._core.capabilities import Capabilities, not_built


class UnfusedCapabilities(Capabilities):
    name = "unfused"
    # Not "batch_invariant": torch chooses each product's order of sums by its shape.
    features = Capabilities.features | {"precise", "block_mask"}
    rules = (lambda _, device: not_built("unfused", device),)
