"""Attention for JAX and Flax, on the same selector and kernels. docs/jax.md is the manual."""

import jax

if jax.__version_info__ < (0, 9):
    raise ImportError(f"te_attn.jax needs JAX 0.9 or later, and this is {jax.__version__}")

from te_attn.jax._flax import flax_attention_fn
from te_attn.jax._function import dot_product_attention
from te_attn.jax._ring import from_balanced_order, to_balanced_order
from te_attn.jax._sequence_descriptor import SequenceDescriptor

__all__ = [
    "DotProductAttention",
    "SequenceDescriptor",
    "dot_product_attention",
    "flax_attention_fn",
    "from_balanced_order",
    "to_balanced_order",
]


def __getattr__(name: str) -> object:
    if name == "DotProductAttention":  # only the module needs Flax
        from te_attn.jax._module import DotProductAttention

        return DotProductAttention
    raise AttributeError(f"module 'te_attn.jax' has no attribute {name!r}")
