"""A drop-in for `torch.nn.functional.scaled_dot_product_attention`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy
from torch.nn.attention.bias import CausalBias, CausalVariant

from te_attn import attention
from te_attn._torch.symbolic import find_tracer
from te_attn.integrations._band import CAUSAL, FULL
from te_attn.integrations._jagged import attend_jagged
from te_attn.integrations._scalars import flag, number
from te_attn.integrations._sdpa_patch import Patch

__all__ = ["patch", "scaled_dot_product_attention"]


def patch() -> Patch:
    """Send this process's calls of torch's `scaled_dot_product_attention` to te_attn.

    It acts at once, on every thread. To undo it, use the result in a `with` statement or call its
    `undo`. A call that te_attn cannot take goes to torch, and the first such call warns.
    """
    return Patch(scaled_dot_product_attention)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Attention over [..., heads, length, head size], with torch's conventions.

    True in a boolean `attn_mask` shows a key, and a floating-point one is added to the scores.
    `is_causal` aligns the first query with the first key. A row that sees no key gives zeros.
    The result is laid out in memory as the query is.
    """
    dropout_p = number("dropout_p", dropout_p)
    if dropout_p is True:
        raise TypeError("dropout_p must be a number, got True; is_causal is the argument after it")
    if not _are_dense(query=query, key=key, value=value):
        arguments = query, key, value, attn_mask, dropout_p, is_causal
        if tracer := find_tracer(arguments):
            keywords = {"scale": scale, "enable_gqa": enable_gqa}
            return tracer.create_proxy(
                "call_function", scaled_dot_product_attention, arguments, keywords
            )
        return _attend_nested(*arguments, scale, enable_gqa)
    leading, kv_heads = _leading_shape(query, key, value, enable_gqa)
    *batch, heads = leading or (1,)
    scores = (*batch, heads, query.size(-2), key.size(-2))
    qkv = [query, key, value]
    has_mask = attn_mask is not None and not isinstance(attn_mask, CausalBias)
    can_merge = not has_mask and not hasattr(query, "device_mesh")  # it may shard either axis
    if can_merge and all(x.is_contiguous() and x.shape[:-2] == leading for x in qkv):
        # As sequences of one head each, the output is written heads first and needs no copy.
        qkv, batch, heads, kv_heads = [x.unsqueeze(-3) for x in qkv], list(leading), 1, 1
    out = attention(
        _as_bshd(qkv[0], batch, heads),
        _as_bshd(qkv[1], batch, kv_heads),
        _as_bshd(qkv[2], batch, kv_heads),
        qkv_format="bshd",
        attention_type="cross",
        attention_dropout=0.0 if dropout_p == 1 else dropout_p,
        softmax_scale=number("scale", scale),
        **_mask_keywords(attn_mask, flag("is_causal", is_causal), scores),
    )
    out = out.unflatten(-1, (heads, value.size(-1))).transpose(1, 2)
    if out.shape[:-2] != leading:
        out = out.reshape(*leading, *out.shape[-2:])
    out = _laid_out_like(query, out)
    return out * 0 if dropout_p == 1 else out


def _attend_nested(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    if mask is not None:
        raise ValueError("attn_mask is given with nested tensors; expected None, as torch does")
    out = attend_jagged(
        query,
        key,
        value,
        enable_gqa,
        attention_dropout=0.0 if dropout_p == 1 else dropout_p,
        softmax_scale=number("scale", scale),
        **(CAUSAL if flag("is_causal", is_causal) else FULL).keywords("padding"),
    )
    return out * 0 if dropout_p == 1 else out


def _laid_out_like(query: Tensor, out: Tensor) -> Tensor:
    """Dense, with its leading axes in memory in the order of the query's, as torch gives it."""
    if out.stride() == query.stride() and out.shape == query.shape:
        return out
    if query.dim() != 4 or query.shape[:-1] != out.shape[:-1] or query.is_contiguous():
        return out.contiguous()
    strides = [stride for stride, size in zip(query.stride(), query.shape, strict=True) if size > 1]
    if query.stride(-1) != 1 or any(stride == 0 for stride in strides):
        return out.contiguous()
    order: list[int] = []
    for axis in range(3):  # sorted() cannot be traced on symbolic strides
        outer = [other for other in order if query.stride(other) >= query.stride(axis)]
        order.insert(len(outer), axis)
    return out.permute(*order, 3).contiguous().permute(*map(order.index, range(3)), 3)


def _are_dense(**tensors: Any) -> bool:
    """False if one is nested or is a proxy of torch.fx's. Raises for anything else."""
    are_dense = True
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            if isinstance(tensor, Proxy):
                return False
            raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
        if tensor.is_nested:
            are_dense = False
        if tensor.dim() < 2:
            raise ValueError(f"{name} must have at least 2 axes, got shape {tuple(tensor.shape)}")
    return are_dense


def _heads(tensor: Tensor) -> int:
    return tensor.size(-3) if tensor.dim() > 2 else 1


def _leading_shape(
    query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool
) -> tuple[tuple[int, ...], int]:
    """The result's shape but for its last two axes, and how many heads key and value need."""
    kv_heads = _heads(key)
    if _heads(value) != kv_heads:
        kv_heads = math.lcm(kv_heads, _heads(value))
    shapes = [tensor.shape[:-2] for tensor in (query, key, value)]
    if enable_gqa and kv_heads and _heads(query) % kv_heads == 0:
        shapes[1:] = [torch.Size((*shape[:-1], 1)) if shape else shape for shape in shapes[1:]]
    if shapes[0] == shapes[1] == shapes[2]:
        return tuple(shapes[0]), kv_heads
    try:
        return tuple(torch.broadcast_shapes(*shapes)), kv_heads
    except RuntimeError:
        given = ", ".join(str(tuple(tensor.shape)) for tensor in (query, key, value))
        raise ValueError(
            f"query, key and value have shapes {given}, whose leading axes do not broadcast; with "
            "enable_gqa=True, key's and value's heads may instead divide query's"
        ) from None


def _as_bshd(tensor: Tensor, batch: Sequence[int], heads: int) -> Tensor:
    if _heads(tensor) not in (1, heads):
        tensor = tensor.repeat_interleave(heads // _heads(tensor), dim=-3)
    last_three = (heads, *tensor.shape[-2:])
    if tensor.shape != (math.prod(batch), *last_three) or len(batch) != 1:
        tensor = tensor.expand(*batch, *last_three).reshape(math.prod(batch), *last_three)
    return tensor.transpose(1, 2)


def _mask_keywords(mask: Tensor | None, is_causal: bool, scores: Sequence[int]) -> dict[str, Any]:
    band = CAUSAL if is_causal else FULL
    if mask is None:
        return band.keywords()
    if isinstance(mask, CausalBias):
        if is_causal:
            raise ValueError("is_causal=True cannot be combined with a CausalBias as attn_mask")
        return CAUSAL.keywords(bottom_right=mask.variant == CausalVariant.LOWER_RIGHT)

    mask = _with_four_axes(mask, scores)
    if mask.dtype != torch.bool:
        bias = {"core_attention_bias_type": "post_scale_bias", "core_attention_bias": mask}
        return {**band.keywords(), **bias}
    if mask.shape[1:] == (1, 1, scores[-1]):
        hidden_keys = (~mask).expand(math.prod(scores[:-3]), -1, -1, -1)
        return {**band.keywords("padding"), "attention_mask": (None, hidden_keys)}
    return {**band.keywords("arbitrary"), "attention_mask": ~mask}


def _with_four_axes(mask: Tensor, scores: Sequence[int]) -> Tensor:
    """Merges the batch axes, and keeps the mask as small as broadcasting allows."""
    if not isinstance(mask, Tensor):
        raise TypeError(f"attn_mask must be a tensor or None, got {type(mask).__name__}")
    axes = range(-mask.dim(), 0)
    if mask.dim() > len(scores) or any(mask.shape[i] not in (1, scores[i]) for i in axes):
        raise ValueError(
            f"attn_mask has shape {tuple(mask.shape)}, which does not broadcast to {tuple(scores)}"
        )
    if not mask.requires_grad:
        mask = mask[tuple(slice(1) if stride == 0 else slice(None) for stride in mask.stride())]
    last_three = (1, 1, 1, *mask.shape)[-3:]
    if math.prod(mask.shape[:-3]) == 1:
        return mask.reshape(1, *last_three)
    return mask.expand(*scores[:-3], *last_three).reshape(math.prod(scores[:-3]), *last_three)
