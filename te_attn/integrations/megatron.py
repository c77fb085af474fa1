"""A `core_attention` for Megatron-Core layer specs that needs no Transformer Engine."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.tensor_parallel import (
    get_cuda_rng_tracker,
    set_tensor_model_parallel_attributes,
)
from megatron.core.transformer.utils import (
    is_layer_window_attention,
    make_sharded_tensors_for_checkpoint,
)
from torch import Tensor

from te_attn import DotProductAttention
from te_attn._torch.selection.choices import current_settings

__all__ = ["CoreAttention"]

_PACKING_FIELDS = (
    "qkv_format",
    "cu_seqlens_q",
    "cu_seqlens_kv",
    "cu_seqlens_q_padded",
    "cu_seqlens_kv_padded",
    "max_seqlen_q",
    "max_seqlen_kv",
)
_PACKED_MASK_TYPES = {
    "no_mask": "padding",
    "causal": "padding_causal",
    "causal_bottom_right": "padding_causal_bottom_right",
}


class CoreAttention(DotProductAttention):
    """Takes the place, and the arguments, of Megatron's `TEDotProductAttention`."""

    def __init__(
        self,
        config: Any,
        layer_number: int,
        attn_mask_type: Any,
        attention_type: str,
        attention_dropout: float | None = None,
        softmax_scale: float | None = None,
        k_channels: int | None = None,
        v_channels: int | None = None,
        num_splits: int | None = None,
        cp_comm_type: str | None = "p2p",
        pg_collection: Any = None,
    ) -> None:
        demanded = current_settings().deterministic or torch.are_deterministic_algorithms_enabled()
        if config.deterministic_mode and not demanded:
            raise ValueError(
                "deterministic_mode is on; expected NVTE_ALLOW_NONDETERMINISTIC_ALGO=0 or "
                "torch.use_deterministic_algorithms(True) as well"
            )
        if attention_dropout is None:
            attention_dropout = config.attention_dropout
        windowed = is_layer_window_attention(
            config.window_size, config.window_attn_skip_freq, layer_number
        )
        tracks_max_logit = bool(config.qk_clip or config.log_max_attention_logit)
        super().__init__(
            config.num_attention_heads,
            (k_channels or config.kv_channels, v_channels or config.kv_channels),
            num_gqa_groups=config.num_query_groups,
            attention_dropout=attention_dropout,
            attn_mask_type=attn_mask_type.name,
            window_size=config.window_size if windowed else None,
            sequence_parallel=config.sequence_parallel,
            tp_size=config.tensor_model_parallel_size,
            get_rng_state_tracker=_rng_tracker(),
            tp_group=_tensor_parallel_group(pg_collection),
            layer_number=layer_number,
            attention_type=attention_type,
            softmax_scale=softmax_scale,
            softmax_type=config.softmax_type,
            return_max_logit=tracks_max_logit,
            softcap=getattr(config, "attn_logit_softcapping", None),
            # Any fixed number of splits asks for results that do not depend on the batch.
            batch_invariant=bool(getattr(config, "batch_invariant_mode", False) or num_splits),
            fp8=_permits_fp8(config, layer_number),
        )
        if config.softmax_type == "learnable":  # so that gradient clipping counts every rank's
            set_tensor_model_parallel_attributes(self.softmax_offset, True, 0, 1)
        self.config = config
        self.cp_comm_type = cp_comm_type or "p2p"
        self.current_max_attn_logits: Tensor | None = None  # Megatron reads and resets it
        self._windowed = windowed
        self._mask_type = attn_mask_type
        if config.context_parallel_size > 1:
            self._use_context_group(_context_parallel_group(pg_collection, self.cp_comm_type))

    def forward(  # type: ignore[override]
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Any,
        attn_mask_type: Any = None,
        attention_bias: Tensor | None = None,
        packed_seq_params: Any = None,
    ) -> Tensor:
        """Takes [s, b, heads, d], or [tokens, heads, d] when packed, and merges the heads."""
        keywords: dict[str, Any] = {
            name: getattr(packed_seq_params, name, None) for name in _PACKING_FIELDS
        }
        mask_type = (attn_mask_type or self._mask_type).name
        if keywords["qkv_format"] == "thd":
            mask_type, attention_mask = _PACKED_MASK_TYPES.get(mask_type, mask_type), None
        elif mask_type == "no_mask" and self._windowed and query.size(0) == 1:
            mask_type = "causal_bottom_right"  # a decoding step: the window ends at the last key
        elif mask_type == "padding" and _has_query_axis(attention_mask):
            mask_type = "arbitrary"  # as the local layer specs give their padding

        with self._context_group_of(packed_seq_params):
            result = super().forward(
                query,
                key,
                value,
                attention_mask,
                attn_mask_type=mask_type,
                core_attention_bias_type="no_bias" if attention_bias is None else "post_scale_bias",
                core_attention_bias=attention_bias,
                **keywords,
            )
        if isinstance(result, Tensor):
            return result
        out, max_logit = result
        if self.current_max_attn_logits is not None:
            max_logit = torch.maximum(self.current_max_attn_logits, max_logit)
        self.current_max_attn_logits = max_logit
        return out

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: tuple[Any, ...] = (), metadata: Any = None
    ) -> dict[str, Any]:
        """For distributed checkpoints: a learnable sink is split by head."""
        return make_sharded_tensors_for_checkpoint(
            dict(self.named_parameters()),
            prefix,
            {"softmax_offset": 0},
            sharded_offsets,
            tp_group=self.tp_group,
            dp_cp_group=(metadata or {}).get("dp_cp_group"),
        )

    @contextmanager
    def _context_group_of(self, packing: Any) -> Iterator[None]:
        """A packed batch may bring a group of its own, which holds for that batch alone."""
        group, usual = getattr(packing, "cp_group", None), self.cp_group
        is_alone = getattr(packing, "local_cp_size", None) == 1
        if group is None and not is_alone:
            yield
            return
        self._use_context_group(None if is_alone else group)
        try:
            yield
        finally:
            self._use_context_group(usual)

    def _use_context_group(self, group: Any) -> None:
        if group is not None and getattr(self.config, "attention_cp_layout", "") == "contiguous":
            raise NotImplementedError(
                'attention_cp_layout is "contiguous"; te_attn takes only load-balanced shards'
            )
        ranks = (
            dist.get_process_group_ranks(group) if isinstance(group, dist.ProcessGroup) else None
        )
        self.set_context_parallel_group(group, ranks, None, self.cp_comm_type)


def _permits_fp8(config: Any, layer_number: int) -> bool:
    """Layers count from 1, over all pipeline stages."""
    if not config.fp8 or not (config.fp8_dot_product_attention or config.fp8_multi_head_attention):
        return False
    last = config.num_layers - config.num_layers_at_end_in_bf16
    is_in_the_middle = config.num_layers_at_start_in_bf16 < layer_number <= last
    return is_in_the_middle or not config.first_last_layers_bf16


def _has_query_axis(mask: Any) -> bool:
    return isinstance(mask, Tensor) and mask.dim() == 4 and mask.size(2) > 1


def _rng_tracker() -> Any:
    return get_cuda_rng_tracker if get_cuda_rng_tracker().is_initialized() else None


def _tensor_parallel_group(groups: Any) -> Any:
    if groups is None:
        return parallel_state.get_tensor_model_parallel_group(check_initialized=False)
    return groups.tp


def _context_parallel_group(groups: Any, comm_type: str) -> Any:
    if comm_type == "a2a+p2p":
        return groups.hcp if groups else parallel_state.get_hierarchical_context_parallel_groups()
    return groups.cp if groups else parallel_state.get_context_parallel_group()
