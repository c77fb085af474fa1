"""The unfused backend takes every shape and dtype, empty problems included."""

from te_attn._core.capabilities import Capabilities, not_built
from te_attn._core.device import Device
from te_attn._core.problem import Problem


class UnfusedCapabilities(Capabilities):
    name = "unfused"
    # Not "batch_invariant": torch chooses each product's order of sums by its shape.
    features = Capabilities.features | {"precise", "block_mask", "shared_dropout", "e4m3"}
    features |= {"score_function"}
    rules = (lambda _, device: not_built("unfused", device),)

    def reads_e4m3(self, problem: Problem, device: Device) -> bool:
        return True
