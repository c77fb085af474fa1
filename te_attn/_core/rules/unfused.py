"""The unfused backend takes every problem, empty ones included."""

from te_attn._core.capabilities import Capabilities
from te_attn._core.rules.common import is_built


class UnfusedCapabilities(Capabilities):
    name = "unfused"
    rules = (is_built("unfused"),)
