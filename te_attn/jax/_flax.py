"""The `attention_fn` of Flax's attention layers, in linen and in nnx."""

from __future__ import annotations

import sys
from typing import Any

import jax.numpy as jnp
from jax import Array

from te_attn._core.options import Options
from te_attn.jax import _arguments as check
from te_attn.jax import _unfused
from te_attn.jax._attend import attend
from te_attn.jax._call import Call


def flax_attention_fn(
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    broadcast_dropout: bool = True,
    dropout_rng: Array | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: Any = None,
    precision: Any = None,
    module: Any = None,
    *,
    # Linen drops the arguments that are not named here, so none may be left to **keywords.
    is_causal: bool = False,
    force_fp32_for_softmax: bool = False,
    qk_attn_weights_einsum: Any = None,
    attn_weights_value_einsum: Any = None,
) -> Array:
    """Flax's `dot_product_attention`: `MultiHeadAttention(..., attention_fn=flax_attention_fn)`.

    Arrays are [*batch, tokens, heads, head size], and a mask keeps where it is not zero. Products
    are always summed in float32, as is the softmax, so the two arguments for that change nothing.
    """
    if qk_attn_weights_einsum or attn_weights_value_einsum:
        raise ValueError("te_attn computes the products in its kernels, and takes no custom einsum")
    given = {"query": query, "key": key, "value": value}
    matrices = [check.array(name, each, "floating-point") for name, each in given.items()]
    dtype, is_unbatched = dtype or jnp.result_type(*matrices), matrices[0].ndim == 3
    arrays = check.matrices(*((x[None] if is_unbatched else x).astype(dtype) for x in matrices))
    if bias is not None:
        arrays["bias"] = check.bias(bias, arrays)
    if mask is not None:
        arrays["mask"] = check.per_score("mask", ~jnp.asarray(mask).astype(bool), arrays)

    is_training = not check.flag("deterministic", deterministic or False)
    options = Options(
        window=(-1, 0) if check.flag("is_causal", is_causal) else (-1, -1),
        scale=check.scale("scale", None, arrays),
        bias_type="no_bias" if bias is None else "post_scale_bias",
        dropout=check.dropout("dropout_rate", dropout_rate, dropout_rng) if is_training else 0.0,
    )
    call = Call(options, shares_dropout=bool(options.dropout and broadcast_dropout))
    if module is not None:
        weights = _unfused.weights(call, arrays)
        module.sow(
            _collection(module), "attention_weights", weights[0] if is_unbatched else weights
        )
    out = attend(arrays, call, dropout_rng)["out"]
    return out[0] if is_unbatched else out


def _collection(module: Any) -> Any:
    nnx = sys.modules.get("flax.nnx")
    return nnx.Intermediate if nnx and isinstance(module, nnx.Module) else "intermediates"
