"""Decoding with a key-value cache."""

from te_attn._torch.inference.attend import attend_cached
from te_attn._torch.inference.params import InferenceParams

__all__ = ["InferenceParams", "attend_cached"]
