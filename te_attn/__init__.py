"""Attention for PyTorch with Transformer Engine's interface, on a backend chosen for each call."""

from te_attn._core.selection.selector import NoBackendError
from te_attn._core.selection.settings import use_backend
from te_attn._version import __version__

try:
    import torch as _  # noqa: F401
except ImportError as _error:  # the core and `explain --arch` do without it
    _torch_error = str(_error)

    def __getattr__(name: str) -> object:
        if name in __all__:
            raise ImportError(f"te_attn.{name} needs torch, which failed to import: {_torch_error}")
        raise AttributeError(f"module 'te_attn' has no attribute {name!r}")
else:
    from te_attn import _released_names, backends, context_parallel  # noqa: F401
    from te_attn._torch.arguments.scores import prepare_mask
    from te_attn._torch.autocast import autocast
    from te_attn._torch.function import attention
    from te_attn._torch.inference.params import InferenceParams
    from te_attn._torch.module import DotProductAttention

__all__ = [
    "DotProductAttention",
    "InferenceParams",
    "NoBackendError",
    "__version__",
    "attention",
    "autocast",
    "backends",
    "context_parallel",
    "prepare_mask",
    "use_backend",
]
