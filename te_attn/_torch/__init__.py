"""The front end for PyTorch."""

from te_attn._torch import requirements  # noqa: F401 - before anything that an old torch lacks
