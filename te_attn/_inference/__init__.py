"""Decoding with a key-value cache."""

from te_attn._inference.attend import attend_cached, step_lengths
from te_attn._inference.params import InferenceParams

__all__ = ["InferenceParams", "attend_cached", "step_lengths"]
