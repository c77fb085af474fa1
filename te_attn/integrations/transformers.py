"""te_attn as an attention implementation for Hugging Face transformers."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.utils import logging

from te_attn import attention
from te_attn._torch.internals import tree_map_only
from te_attn.integrations._band import CAUSAL, FULL, Band
from te_attn.integrations._deferred import Deferred
from te_attn.integrations._scalars import number
from te_attn.integrations._transformers_mask import Pattern, create_mask
from te_attn.integrations._transformers_packing import (
    as_dense,
    given_packing,
    split_by_lengths,
    split_by_positions,
)

__all__ = ["register"]

_logger = logging.get_logger(__name__)
_REFUSED_KEYWORDS = {
    "indices": "a choice of keys",
    "block_indices": "a choice of keys",
    "sinks": "a sink for each token",
    "block_table": "a paged cache",
}


def register() -> None:
    """Makes `attn_implementation="te_attn"` available to every model. It may be called again."""
    AttentionInterface.register("te_attn", _attend)
    AttentionMaskInterface.register("te_attn", create_mask)


def _attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes [batch, heads, length, d], and gives [batch, length, heads, d] and no weights."""
    _check_others(module, others)
    if len(query) == 1 and len(key) > 1:  # learned queries that the batch shares
        query = query.expand(len(key), -1, -1, -1)
    batch, heads, seq_q, _ = query.shape
    sizes = batch, seq_q, key.size(2)
    pattern, additive_mask = _read_mask(module, attention_mask, sizes[1:], others)
    if (packing := given_packing(others)) is not None:
        pattern = split_by_lengths(pattern, packing, sizes)
    elif not getattr(module, "is_cross_attention", False):
        pattern = split_by_positions(pattern, others.get("position_ids"), sizes)
    bias = _joined_bias(position_bias, additive_mask, value.dtype)
    if pattern.packing is not None and bias is not None:
        pattern = as_dense(pattern, sizes)

    # Norms and rotary embeddings kept in float32 can leave the queries and keys wider.
    q, k, v = (tensor.to(value.dtype).transpose(1, 2) for tensor in (query, key, value))
    if pattern.packing is not None:
        q, k, v = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
    # A model spread over devices creates its mask on the first.
    masking = tree_map_only(Tensor, lambda tensor: tensor.to(q.device), pattern.keywords())
    out = attention(
        q,
        k,
        v,
        qkv_format="bshd" if pattern.packing is None else "thd",
        attention_type="cross",
        core_attention_bias_type="no_bias" if bias is None else "post_scale_bias",
        core_attention_bias=bias,
        attention_dropout=dropout,
        softmax_scale=number("scaling", scaling),
        softcap=softcap,
        softmax_offset=s_aux,
        deterministic=bool(others.get("deterministic")),
        **masking,
    )
    return out.view(batch, seq_q, heads, value.size(-1)), None


def _check_others(module: torch.nn.Module, others: dict[str, Any]) -> None:
    for name, meaning in _REFUSED_KEYWORDS.items():
        if others.get(name) is not None:
            raise NotImplementedError(
                f"{type(module).__name__} passes `{name}`, {meaning}, which te_attn does not "
                'take: use attn_implementation="eager"'
            )
    if others.get("output_attentions"):
        _logger.warning_once(
            'te_attn returns no attention weights: use attn_implementation="eager" for those'
        )


def _read_mask(
    module: torch.nn.Module, mask: Tensor | None, lengths: tuple[int, int], others: dict[str, Any]
) -> tuple[Pattern, Tensor | None]:
    """The pattern of visible keys, and what else must be added to the scores."""
    if mask is None:
        return Pattern(_declared_band(module, others), bottom_right=lengths[0] != lengths[1]), None
    if isinstance(mask, Deferred):
        if mask.description is not None and mask.shape[2:] == lengths:
            return mask.description, None
        mask = mask.materialise()
    mask = mask[(None,) * (4 - mask.dim())][..., : lengths[1]]
    # Beside a mask of the caller's own, positions may repeat for other reasons, as in a draft tree.
    if mask.is_floating_point():
        return Pattern(is_split=True), mask
    return Pattern(hidden=mask == 0, is_split=True), None


def _declared_band(module: torch.nn.Module, others: dict[str, Any]) -> Band:
    causal = others.get("is_causal")
    if causal is None:
        causal = getattr(module, "is_causal", False)
    band = CAUSAL if causal else FULL
    window = others.get("sliding_window")
    if isinstance(window, tuple):
        return band.within(Band.of_window(window))
    # A single number counts the query itself.
    return band.within(Band(window - 1, window - 1)) if window else band


def _joined_bias(bias: Tensor | None, mask: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    if mask is not None:
        bias = mask if bias is None else bias + mask
    if bias is None:
        return None
    return (bias if bias.dtype == dtype else bias.float())[(None,) * (4 - bias.dim())]
