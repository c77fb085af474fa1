"""The unfused backend takes every problem, empty ones included."""

from te_attn._core.capabilities import Capabilities, not_built


class UnfusedCapabilities(Capabilities):
    name = "unfused"
    rules = (lambda _, device: not_built("unfused", device),)
