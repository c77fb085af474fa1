"""The fused backend: cuDNN's attention graphs, held to the backend contract by small guards."""

from te_attn._torch.backends.fused.backend import FusedBackend

__all__ = ["FusedBackend"]
