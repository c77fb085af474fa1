"""Attention for PyTorch with Transformer Engine's interface, on a backend chosen for each call."""

from te_attn import _requirements, backends, context_parallel  # noqa: F401 - the check comes first
from te_attn._arguments.scores import prepare_mask
from te_attn._functional import attention
from te_attn._inference import InferenceParams
from te_attn._module import DotProductAttention
from te_attn._selection import NoBackendError, use_backend
from te_attn._version import __version__

__all__ = [
    "DotProductAttention",
    "InferenceParams",
    "NoBackendError",
    "__version__",
    "attention",
    "backends",
    "context_parallel",
    "prepare_mask",
    "use_backend",
]
