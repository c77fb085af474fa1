"""Transformer Engine's `DotProductAttention` for linen."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from flax import linen as nn
from jax import Array, lax

from te_attn._core.options import Options
from te_attn.jax import _arguments as check
from te_attn.jax._attend import attend, ring_over
from te_attn.jax._call import Arrays, Call, statistics_dtype
from te_attn.jax._sequence_descriptor import read_descriptor

_CAUSAL_MASKS = ("causal", "causal_bottom_right", "bottom_right_causal")
_MASK_TYPES = (
    "no_mask",
    "padding",
    *_CAUSAL_MASKS,
    "padding_causal",
    "causal_padding",
    "padding_causal_bottom_right",
    "causal_padding_bottom_right",
    "bottom_right_causal_padding",
    "bottom_right_padding_causal",
)
_LAYOUTS = ("bshd_bshd_bshd", "bs3hd", "bshd_bs2hd", "thd_thd_thd", "t3hd", "thd_t2hd")
_BIAS_TYPES = ("no_bias", "pre_scale_bias", "post_scale_bias")
_SOFTMAX_TYPES = ("vanilla", "off_by_one", "learnable")
_STRATEGIES = ("default", "all_gather", "allgather", "ring")
_HEAD_AXIS = "nvte_head"  # the logical axis of Transformer Engine's sharding rules


class DotProductAttention(nn.Module):
    """`transformer_engine.jax.flax.DotProductAttention`, on a backend chosen for each call.

    Arrays are [batch, tokens, heads, head size], also for the thd layouts, whose rows each hold
    up to `max_segments_per_seq` sequences. docs/jax.md lists the differences.
    """

    head_dim: int
    num_attention_heads: int
    num_gqa_groups: int | None = None
    attention_dropout: float = 0.0
    attn_mask_type: str = "causal"
    attn_bias_type: str | None = None
    dtype: Any = None
    dropout_rng_name: str = "dropout"
    float32_logits: bool = False  # they always are
    qkv_layout: str = "bshd_bshd_bshd"
    scale_factor: float | None = None
    transpose_batch_sequence: bool | None = None
    window_size: tuple[int, int] | None = None
    max_segments_per_seq: int | None = 1
    context_parallel_causal_load_balanced: bool = False
    context_parallel_axis: str = ""
    context_parallel_strategy: str = "DEFAULT"  # each gives the same result, and runs as a ring
    context_checkpoint_name: str = "context"
    softmax_type: str = "vanilla"
    score_mod: Any = None
    score_mod_bprop: Any = None
    return_max_logit: bool = False

    @nn.compact
    def __call__(
        self,
        query: Array,
        key: Array | None = None,
        value: Array | None = None,
        sequence_descriptor: Any = None,
        bias: Array | None = None,
        *,
        deterministic: bool = False,
        mask: Any = None,
        score_mod_tensors: Any = None,
        score_mod_bprop_tensors: Any = None,
    ) -> Any:
        """`sequence_descriptor`, or `mask`, may also be an array in which True hides."""
        if self.score_mod or self.score_mod_bprop or score_mod_tensors or score_mod_bprop_tensors:
            raise ValueError("score_mod builds a graph of cuDNN's, which te_attn.jax cannot run")
        if mask is not None and sequence_descriptor is not None:
            raise ValueError("sequence_descriptor and mask are both given; expected one")
        layout = self._choice("qkv_layout", _LAYOUTS)
        mask_type = self._choice("attn_mask_type", _MASK_TYPES)
        arrays = self._matrices(layout, query, key, value)
        given = sequence_descriptor if mask is None else mask
        arrays |= _visibility(given, arrays, mask_type, is_packed=layout[0] == "t")
        if bias is not None:
            if layout[0] == "t":
                raise ValueError(f"bias is given; expected none with qkv_layout {layout!r}")
            arrays["bias"] = check.bias(bias, arrays)
        arrays |= self._sink(arrays["q"])

        call = self._describe(arrays, mask_type, check.flag("deterministic", deterministic))
        rng = self.make_rng(self.dropout_rng_name) if call.options.dropout else None
        results = attend(arrays, call, rng)
        out = results["out"].swapaxes(0, 1) if self.transpose_batch_sequence else results["out"]
        if not self.return_max_logit:
            return out
        largest = lax.stop_gradient(results["row_max"]).max((0, 2), initial=-jnp.inf)
        if call.ring and call.ring.is_manual:
            largest = lax.pmax(largest, call.ring.axis)
        return out, largest.astype(out.dtype)

    def _choice(self, name: str, allowed: tuple[str, ...]) -> str:
        value = getattr(self, name)
        if not isinstance(value, str) or value.lower() not in allowed:
            raise ValueError(f"{name} is {value!r}; expected one of {', '.join(allowed)}")
        return value.lower()

    def _matrices(self, layout: str, query: Any, key: Any, value: Any) -> Arrays:
        if "3" in layout:
            query, key, value = _unstack("query", query, 3)
        elif "2" in layout:
            key, value = _unstack("key", key, 2)
        given = {"query": query, "key": key, "value": value}
        matrices = [check.array(name, each, "floating-point") for name, each in given.items()]
        if matrices[0].ndim != 4:
            raise ValueError(f"query has shape {matrices[0].shape}; expected 4 axes")
        if self.dtype is not None and self.dtype != matrices[0].dtype:
            raise ValueError(f"dtype is {self.dtype}; expected the inputs', {matrices[0].dtype}")
        if self.transpose_batch_sequence:
            matrices = [each.swapaxes(0, 1) for each in matrices]
        return check.matrices(*matrices)

    def _sink(self, q: Array) -> Arrays:
        kind, heads = self._choice("softmax_type", _SOFTMAX_TYPES), q.shape[2]
        if kind == "vanilla":
            return {}
        sink = jnp.zeros(heads)
        if kind == "learnable":
            zeros = nn.with_logical_partitioning(
                nn.initializers.zeros, (None, _HEAD_AXIS, None, None)
            )
            # Where Transformer Engine's checkpoints have it.
            sink = _Sink(zeros, name="_FusedDotProductAttention_0")(heads)
        return {"sink": sink.reshape(1, heads).astype(statistics_dtype(q.dtype))}

    def _bias_type(self, is_given: bool) -> str:
        if self.attn_bias_type is None:
            return "post_scale_bias" if is_given else "no_bias"
        kind = self._choice("attn_bias_type", _BIAS_TYPES)
        if is_given == (kind == "no_bias"):
            raise ValueError(
                f"attn_bias_type is {kind!r}, and bias is {'given' if is_given else None}"
            )
        return kind

    def _describe(self, arrays: Arrays, mask_type: str, deterministic: bool) -> Call:
        bounds: Any = self.window_size or (-1, -1)
        if isinstance(bounds, (tuple, list)):
            bounds = [None if bound == -1 else bound for bound in bounds]
        scale = self.scale_factor
        rate = check.real("attention_dropout", self.attention_dropout, 0, 1)
        options = Options(
            window=check.window("window_size", bounds, "causal" in mask_type),
            bottom_right="bottom_right" in mask_type,
            scale=check.scale("", None, arrays)
            if scale is None
            else check.real("scale_factor", scale),
            bias_type=self._bias_type("bias" in arrays),
            dropout=0.0 if deterministic else rate,
            return_max_logit=check.flag("return_max_logit", self.return_max_logit),
        )
        call = Call(options, zero_id_is_padding=True, checkpoint_name=self.context_checkpoint_name)
        if "q_ids" in arrays:
            most = check.integer("max_segments_per_seq", self.max_segments_per_seq, 1)
            call = call._replace(max_segments=most)
        self._choice("context_parallel_strategy", _STRATEGIES)
        if not self.context_parallel_axis:
            return call
        is_balanced = bool(self.context_parallel_causal_load_balanced)
        if is_balanced and self.qkv_layout[0] in "tT":
            raise ValueError("a load-balanced thd layout is striped, which te_attn.jax cannot run")
        return call._replace(ring=ring_over(self.context_parallel_axis, is_balanced, arrays, call))


class _Sink(nn.Module):
    initializer: Any

    @nn.compact
    def __call__(self, heads: int) -> Array:
        return self.param("softmax_offset", self.initializer, (1, heads, 1, 1), jnp.float32)


def _unstack(name: str, packed: Any, count: int) -> tuple[Array, ...]:
    packed = check.array(name, packed, "floating-point")
    if packed.ndim != 5 or packed.shape[2] != count:
        raise ValueError(
            f"{name} has shape {packed.shape}; this qkv_layout has [b, s, {count}, h, d]"
        )
    return jnp.unstack(packed, axis=2)


def _visibility(given: Any, arrays: Arrays, mask_type: str, is_packed: bool) -> Arrays:
    """As in Transformer Engine, only a padding mask type reads what is given."""
    if "padding" not in mask_type:
        if is_packed:
            raise ValueError(f"attn_mask_type is {mask_type!r}; a thd layout needs a padding one")
        return {}
    if hasattr(given, "seqlens"):
        return read_descriptor(given, arrays, is_packed)
    if given is None or is_packed:
        raise ValueError(f"attn_mask_type is {mask_type!r}; expected a SequenceDescriptor with it")
    mask = check.per_score("mask", jnp.asarray(given).astype(bool), arrays)
    if "bottom_right" not in mask_type:
        return {"mask": mask}
    # The diagonal runs through the last query and the last key that the mask leaves.
    found = {"mask": mask}
    for side, matrix, others in (("q", "q", (1, 3)), ("kv", "k", (1, 2))):
        batch, rows = arrays[matrix].shape[:2]
        counts = jnp.where(mask.all(others), 0, jnp.arange(1, rows + 1, dtype=jnp.int32)[None])
        found[f"{side}_lengths"] = jnp.broadcast_to(counts.max(1, keepdims=True), (batch, 1))
    return found
