"""te_attn as an attention implementation for Hugging Face transformers."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.utils import logging

from te_attn import attention
from te_attn._torch.arguments.call import Checked, check_arguments
from te_attn._torch.autocast import permits_fp8
from te_attn._torch.internals import tree_map_only
from te_attn._torch.op.attend import attend
from te_attn.integrations._band import CAUSAL, FULL, Band
from te_attn.integrations._deferred import Deferred
from te_attn.integrations._scalars import number
from te_attn.integrations._transformers_hooks import NAME, TOWER_NAME, install
from te_attn.integrations._transformers_mask import create_mask
from te_attn.integrations._transformers_packing import given_packing, separate
from te_attn.integrations._transformers_pattern import Pattern

__all__ = ["register"]

_logger = logging.get_logger(__name__)
_REFUSED_KEYWORDS = {
    "block_indices": "a choice of blocks of keys",
    "sinks": "a sink for each token",
    "block_table": "a paged cache",
}
# These say `is_causal` in layers that are not. Their models have only `eager`, which never asks.
_NOT_CAUSAL = {"BridgeTowerSelfAttention"}


def register() -> None:
    """Makes `attn_implementation="te_attn"` available to every model. It may be called again."""
    for name in (NAME, TOWER_NAME):
        AttentionInterface.register(name, _attend)
        AttentionMaskInterface.register(name, create_mask)
    AttentionInterface.register(f"paged|{NAME}", _attend_paged)
    install()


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
    indices: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes [batch, heads, length, d], and gives [batch, length, heads, d] and no weights."""
    _check_others(module, others)
    query_batch, heads, seq_q, _ = query.shape
    batch, _, seq_kv, head_v = value.shape
    if query_batch == 1 and batch > 1:  # learned queries that the batch shares
        query = query.expand(batch, -1, -1, -1)
    sizes = batch, seq_q, seq_kv
    if indices is not None and isinstance(attention_mask, Deferred):
        attention_mask = attention_mask.materialise()  # as the model has, to choose its keys
    pattern, additive_mask = _read_mask(module, attention_mask, sizes[1:], others)
    if indices is not None:
        pattern = _keeping_only(indices, pattern, seq_kv)
    bias = _joined_bias(position_bias, additive_mask, value.dtype)
    positions = None
    if seq_q > 1 and not getattr(module, "is_cross_attention", False):
        given = others.get("position_ids")
        positions = pattern.position_ids if given is None else given
    pattern = separate(pattern, given_packing(others), positions, sizes, keep_rows=bias is not None)

    # Norms and rotary embeddings kept in float32 can leave the queries and keys wider.
    if not query.dtype == key.dtype == value.dtype:
        query, key = query.to(value.dtype), key.to(value.dtype)
    settings = dropout, scaling, softcap, bool(others.get("deterministic")), permits_fp8()
    if pattern.packing is not None:
        out = _attend_packed(query, key, value, pattern, s_aux, settings)
    else:
        scalars = settings, pattern.band, pattern.bottom_right
        tensors = query, key, value, pattern.padding, pattern.hidden, bias, s_aux
        out, _, _ = attend(_check_unpacked, scalars, tensors, 2, None)
    return out.view(batch, seq_q, heads, head_v), None


def _check_unpacked(scalars: Any, tensors: Any) -> Checked:
    """The plan cache skips all of this for a known call, as host time bounds a step of decoding."""
    settings, band, bottom_right = scalars
    query, key, value, padding, hidden, bias, sink = tensors
    checked = check_arguments(
        query_layer=_batch_then_length(query),
        key_layer=_batch_then_length(key),
        value_layer=_batch_then_length(value),
        qkv_format="bshd",
        core_attention_bias_type="no_bias" if bias is None else "post_scale_bias",
        core_attention_bias=bias,
        **_keywords(Pattern(band, bottom_right, padding, hidden=hidden), query, sink, settings),
    )
    checked = checked._replace(operands=checked.operands._replace(q=query, k=key, v=value))
    # Gradients are dense in their operand's shape, and the projections want theirs batch first.
    if torch.is_grad_enabled() or not type(query) is type(key) is type(value) is Tensor:
        transposes = [(name, _batch_then_length) for name in "qkv"]
        return checked._replace(changes=[*checked.changes, *transposes])
    return checked._replace(options=checked.options._replace(heads_first=True))


def _attend_packed(
    query: Tensor, key: Tensor, value: Tensor, pattern: Pattern, sink: Any, settings: Any
) -> Tensor:
    qkv = [_batch_then_length(each).flatten(0, 1) for each in (query, key, value)]
    keywords = _keywords(pattern, query, sink, settings)
    if pattern.order is None:
        return attention(*qkv, qkv_format="thd", **keywords)
    order = pattern.order.to(query.device)
    out = attention(*[each.index_select(0, order) for each in qkv], qkv_format="thd", **keywords)
    return torch.empty_like(out).index_copy(0, order, out)


def _batch_then_length(heads_first: Tensor) -> Tensor:
    return heads_first.transpose(1, 2)


def _keywords(pattern: Pattern, query: Tensor, sink: Any, settings: Any) -> dict[str, Any]:
    dropout, scaling, softcap, deterministic, fp8 = settings
    masking = pattern.keywords()
    if pattern.is_off(query):  # a model spread over devices creates its mask on the first
        masking = tree_map_only(Tensor, lambda x: x.to(query.device), masking)
    return masking | {
        "attention_type": "cross",
        "attention_dropout": dropout,
        "softmax_scale": number("scaling", scaling),
        "softcap": softcap,
        "softmax_offset": sink,
        "deterministic": deterministic,
        "fp8": fp8,
    }


def _attend_paged(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    cache: Any = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """For continuous batching, whose cache gathers each request's keys into one packed row."""
    if cache is None:
        raise ValueError(f'"paged|{NAME}" is for generate_batch; expected "{NAME}" for other calls')
    layer = module.layer_idx
    gathered = cache.update(key, value, layer, others["read_index"], others["write_index"])
    key, value = (tensor.transpose(0, 1)[None] for tensor in gathered)
    window = cache.sliding_windows[layer]  # 1 stands for none
    cu_seqlens, longest = others["cu_seq_lens_k"], others["max_seqlen_k"]
    if isinstance(cu_seqlens, dict):
        kind = "full_attention" if window == 1 else "sliding_attention"
        cu_seqlens, longest = cu_seqlens[kind], longest[kind]
    others.update(
        cu_seq_lens_k=cu_seqlens,
        max_length_q=others["max_seqlen_q"],
        max_length_k=longest,
        is_causal=True,
        sliding_window=None if window == 1 else window,
    )
    return _attend(module, query, key, value, None, **others)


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
        if mask.description is not None and mask.sizes[2:] == lengths:
            return mask.description, None
        mask = mask.materialise()
    mask = mask[(None,) * (4 - mask.dim())][..., : lengths[1]]
    # Beside a mask of the caller's own, positions may repeat for other reasons, as in a draft tree.
    if mask.is_floating_point():
        return Pattern(ignores_positions=True), mask
    return Pattern(hidden=mask == 0, ignores_positions=True), None


def _keeping_only(indices: Tensor, pattern: Pattern, keys: int) -> Pattern:
    """`indices` is [batch, queries, choices], in which a number that is no key chooses nothing."""
    indices = indices.long().where((indices >= 0) & (indices < keys), keys)
    hidden = indices.new_ones((*indices.shape[:-1], keys + 1), dtype=torch.bool)
    hidden = hidden.scatter(-1, indices, False)[..., :keys]
    hidden = hidden[:, None] if hidden.dim() == 3 else hidden
    return replace(pattern, hidden=hidden if pattern.hidden is None else hidden | pattern.hidden)


def _declared_band(module: torch.nn.Module, others: dict[str, Any]) -> Band:
    causal = others.get("is_causal")
    if causal is None:
        causal = getattr(module, "is_causal", False) and type(module).__name__ not in _NOT_CAUSAL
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
