"""te_attn as an attention implementation for Hugging Face transformers."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.utils import logging

from te_attn import attention
from te_attn.integrations._band import CAUSAL, FULL, Band
from te_attn.integrations._deferred import Deferred
from te_attn.integrations._transformers_mask import Packing, Pattern, create_mask

__all__ = ["register"]

_logger = logging.get_logger(__name__)
_PACKING_KEYWORDS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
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
    pattern, additive_mask = _read_mask(module, attention_mask, (seq_q, key.size(2)), others)
    pattern = _with_given_packing(pattern, others)
    bias = _joined_bias(position_bias, additive_mask, value.dtype)
    if pattern.packing is not None and bias is not None:
        pattern = _unpacked(pattern, batch, seq_q, key.size(2))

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
        softmax_scale=scaling,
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
    return (Pattern(), mask) if mask.is_floating_point() else (Pattern(hidden=mask == 0), None)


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


def _with_given_packing(pattern: Pattern, others: dict[str, Any]) -> Pattern:
    """As for flash attention, a collator's lengths count when nothing is padded."""
    given = [others.get(name) for name in _PACKING_KEYWORDS]
    if any(part is None for part in given) or pattern.padding or pattern.hidden is not None:
        return pattern
    return replace(pattern, packing=Packing(*given))  # type: ignore[arg-type]


def _unpacked(pattern: Pattern, batch: int, seq_q: int, seq_kv: int) -> Pattern:
    """The same pattern as a dense mask, since a bias is indexed by batch row, not by sequence."""
    assert pattern.packing is not None

    def sequence_ids(cu_seqlens: Tensor, length: int) -> Tensor:
        tokens = torch.arange(batch * length, device=cu_seqlens.device).view(batch, 1, length)
        return torch.bucketize(tokens, cu_seqlens, right=True)

    of_queries = sequence_ids(pattern.packing.cu_seqlens_q, seq_q)
    of_keys = sequence_ids(pattern.packing.cu_seqlens_kv, seq_kv)
    return replace(pattern, packing=None, hidden=of_queries[..., None] != of_keys[..., None, :])


def _joined_bias(bias: Tensor | None, mask: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    if mask is not None:
        bias = mask if bias is None else bias + mask
    if bias is None:
        return None
    return (bias if bias.dtype == dtype else bias.float())[(None,) * (4 - bias.dim())]
