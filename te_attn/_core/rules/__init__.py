"""The registry of backends, as the selector sees them: names, features and rules."""

from te_attn._core.capabilities import Capabilities
from te_attn._core.rules.flash import FlashCapabilities
from te_attn._core.rules.fused import FusedCapabilities
from te_attn._core.rules.unfused import UnfusedCapabilities

BACKENDS: dict[str, Capabilities] = {
    kind.name: kind() for kind in (FlashCapabilities, FusedCapabilities, UnfusedCapabilities)
}
