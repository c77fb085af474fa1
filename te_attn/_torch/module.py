"""Attention as a module, with Transformer Engine's interface."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from typing import Any

import torch
from torch import Tensor

from te_attn._core.options import FORMATS
from te_attn._core.selection.selector import Selection
from te_attn._core.selection.settings import backend_name
from te_attn._torch.arguments import options as check
from te_attn._torch.arguments.order import softcap_may_be_left_out
from te_attn._torch.arguments.scalars import choice, flag, integer
from te_attn._torch.autocast import permits_fp8
from te_attn._torch.function import Mask
from te_attn._torch.inference.attend import attend_cached
from te_attn._torch.inference.params import InferenceParams
from te_attn._torch.internals import never_compiled
from te_attn._torch.layer import check_layer_call
from te_attn._torch.op.attend import attend, attend_checked, check_only
from te_attn._torch.op.steps import draw_seed
from te_attn._torch.parallel.attend import attend_sharded, shard_count
from te_attn._torch.policies import DISPATCHES, attend_by_policy, check_policy_call
from te_attn._torch.score.tracing import ScoreFn, add_score_fn, add_score_mod
from te_attn._torch.selection.record import Record
from te_attn._torch.symbolic import Traced
from te_attn._torch.warn import warn

SOFTMAX_TYPES = ("vanilla", "off-by-one", "learnable")


class DotProductAttention(torch.nn.Module):
    """Scaled dot-product attention on the fastest backend that can run each call.

    It takes the arguments of Transformer Engine's class of the same name, in the same order and
    with the same defaults, and loads its checkpoints. docs/usage.md describes them all.

    Args:
        num_attention_heads: Query heads, before any tensor-parallel split.
        kv_channels: The head size, or the pair (query and key, value).
        num_gqa_groups: Key and value heads, before any split; as many as query heads by default.
        attention_dropout: Applied to the probabilities in training mode.
        qkv_format: "sbhd", "bshd" or "thd".
        attn_mask_type: "no_mask", "padding", "causal", "padding_causal", "causal_bottom_right",
            "padding_causal_bottom_right" or "arbitrary".
        window_size: How many keys to the (left, right) of its diagonal a query sees.
        softcap: Squashes each scaled score s to softcap * tanh(s / softcap); 0 or None is off.
        softmax_type: "vanilla", "off-by-one" or "learnable".
        backend: Forces "flash", "fused" or "unfused".
        precise: More exact gradients in 16 bits, for one more saved tensor of the output's size.
        batch_invariant: A row's output has the same bits whatever else is in the call.
        fp8: Permits 8-bit products where they are faster, as `te_attn.autocast` does.
    """

    # For modules that were pickled without them.
    load_balancing_strategy: Enum | str = "dual_chunk_swap"
    precise = batch_invariant = fp8 = False

    @softcap_may_be_left_out
    def __init__(
        self,
        num_attention_heads: int,
        kv_channels: int | Sequence[int],
        num_gqa_groups: int | None = None,
        attention_dropout: float = 0.0,
        qkv_format: str = "sbhd",
        attn_mask_type: str = "causal",
        window_size: Sequence[int] | None = None,
        bottom_right_diagonal: bool | None = None,
        softcap: float | None = 0.0,
        sequence_parallel: bool = False,
        tp_size: int = 1,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        tp_group: Any = None,
        layer_number: int | None = None,
        attention_type: str = "self",
        cp_group: Any = None,
        cp_global_ranks: list[int] | None = None,
        cp_stream: torch.cuda.Stream | None = None,
        cp_comm_type: str = "p2p",
        softmax_scale: float | None = None,
        softmax_type: str = "vanilla",
        return_max_logit: bool = False,
        name: str | None = None,
        *,
        backend: str | None = None,
        precise: bool = False,
        batch_invariant: bool = False,
        fp8: bool = False,
    ) -> None:
        super().__init__()
        self._set_heads(num_attention_heads, num_gqa_groups, kv_channels, tp_size, tp_group)
        self.set_tensor_parallel_group(tp_group)
        self.set_context_parallel_group(cp_group, cp_global_ranks, cp_stream, cp_comm_type)
        self.attention_dropout = check.dropout(attention_dropout)
        self.qkv_format = choice("qkv_format", qkv_format, FORMATS)
        self.attn_mask_type = check.mask_type(attn_mask_type)
        self.window_size, warning = check.window(window_size, self.attn_mask_type)
        if warning:
            warn(warning)
        self.bottom_right_diagonal = bottom_right_diagonal
        self.sequence_parallel = sequence_parallel
        if get_rng_state_tracker is not None and not callable(get_rng_state_tracker):
            raise TypeError(
                f"get_rng_state_tracker is {get_rng_state_tracker!r}; expected a callable"
            )
        self.get_rng_state_tracker = get_rng_state_tracker
        self.layer_number = 1 if layer_number is None else layer_number
        self.attention_type = choice("attention_type", attention_type, ("self", "cross"))
        self.softmax_scale = check.scale(softmax_scale)
        self.softmax_type = choice("softmax_type", softmax_type, SOFTMAX_TYPES)
        self.return_max_logit = return_max_logit
        self.name = name
        self.softcap = check.score_cap(softcap)
        self.backend = backend_name("backend", backend)
        self.precise, self.fp8 = flag("precise", precise), flag("fp8", fp8)
        self.batch_invariant = flag("batch_invariant", batch_invariant)
        self.softmax_offset: torch.nn.Parameter | None = None
        if self.softmax_type == "learnable":
            local_heads = self.num_attention_heads // self.tp_size
            self.softmax_offset = torch.nn.Parameter(torch.zeros(local_heads))
        self._record = Record()

    def _set_heads(
        self, heads: int, groups: int | None, channels: Any, tp_size: int, tp_group: Any
    ) -> None:
        heads = integer("num_attention_heads", heads, 1)
        groups = heads if groups is None else integer("num_gqa_groups", groups, 1)
        if tp_group is not None:
            tp_size = torch.distributed.get_world_size(tp_group)
        self.tp_size = integer("tp_size", tp_size, 1)
        if heads % groups:
            raise ValueError(
                f"num_gqa_groups is {groups}; expected a divisor of num_attention_heads, {heads}"
            )
        if groups % self.tp_size:
            raise ValueError(
                f"tp_size is {tp_size}; expected a divisor of num_gqa_groups, {groups}"
            )
        pair = channels if isinstance(channels, (tuple, list)) else (channels, channels)
        if len(pair) != 2:
            raise ValueError(f"kv_channels is {channels!r}; expected an integer or a pair")
        self.num_attention_heads, self.num_gqa_groups = heads, groups
        self.num_gqa_groups_per_partition = groups // self.tp_size
        self.hidden_size_per_attention_head_k = integer("kv_channels", pair[0], 1)
        self.hidden_size_per_attention_head_v = integer("kv_channels", pair[1], 1)

    @property
    def last_selection(self) -> Selection | None:
        """The backend of the latest call, why it was chosen, and the others' refusals."""
        return self._record.latest

    def set_tensor_parallel_group(self, tp_group: Any) -> None:
        """Give the group over which the heads are split."""
        rank = 0
        if tp_group is not None:
            size = torch.distributed.get_world_size(tp_group)
            if size != self.tp_size:
                raise ValueError(f"tp_group has {size} ranks; expected tp_size, {self.tp_size}")
            rank = torch.distributed.get_rank(tp_group)
        self.tp_group, self._tp_rank = tp_group, rank

    def set_context_parallel_group(
        self,
        cp_group: Any,
        cp_global_ranks: list[int] | None,
        cp_stream: torch.cuda.Stream | None,
        cp_comm_type: str = "p2p",
        load_balancing_strategy: Enum | str = "dual_chunk_swap",
    ) -> None:
        """Give the group over which sequences are split, or None; it may change between calls."""
        strategy = getattr(load_balancing_strategy, "value", load_balancing_strategy)
        choice("load_balancing_strategy", strategy, ("dual_chunk_swap",))
        self.load_balancing_strategy = load_balancing_strategy
        self.cp_group, self.cp_global_ranks = cp_group, cp_global_ranks
        self.cp_stream, self.cp_comm_type = cp_stream, cp_comm_type

    @softcap_may_be_left_out
    def forward(
        self,
        query_layer: Tensor | None = None,
        key_layer: Tensor | None = None,
        value_layer: Tensor | None = None,
        attention_mask: Mask = None,
        qkv_format: str | None = None,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_kv: Tensor | None = None,
        cu_seqlens_q_padded: Tensor | None = None,
        cu_seqlens_kv_padded: Tensor | None = None,
        max_seqlen_q: int | None = None,
        max_seqlen_kv: int | None = None,
        attn_mask_type: str | None = None,
        window_size: Sequence[int] | None = None,
        bottom_right_diagonal: bool | None = None,
        softcap: float | None = None,
        checkpoint_core_attention: bool = False,
        core_attention_bias_type: str = "no_bias",
        core_attention_bias: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
        fast_zero_fill: bool = True,
        inference_params: InferenceParams | None = None,
        pad_between_seqs: bool | None = None,
        fp8_output: bool = False,
        bf16_backward: bool = False,
        num_splits: int | None = 1,
        score_mod: Any = None,
        score_mod_bprop: Any = None,
        score_mod_tensors: Any = None,
        score_mod_bprop_tensors: Any = None,
        qkv_layer: Tensor | None = None,
        kv_layer: Tensor | None = None,
        qkv_interleave_dim: int = -3,
        thd_attention_policies: Sequence[Mapping[str, Any]] | None = None,
        thd_attention_policy_dispatch: str = "auto",
        *,
        score_fn: ScoreFn | None = None,
    ) -> Any:
        """The output, with its heads merged into the last axis; also the max logit if asked for.

        `score_fn` is FlexAttention's `(score, batch, head, q_index, kv_index)`, and `score_mod`
        Transformer Engine's `(graph, score, tensors)`. docs/score-functions.md describes both.

        `checkpoint_core_attention`, `fast_zero_fill`, `pad_between_seqs`, `num_splits` and
        `thd_attention_policy_dispatch` change nothing: no backend keeps its scores, and gaps and
        splits are always handled. Nor does `bf16_backward`: gradients have their inputs' dtype.
        """
        fp8 = self.fp8 or permits_fp8(self._record)
        if fp8_output and fp8:
            raise ValueError("fp8_output is set; expected False, as the output has 16 bits")
        if thd_attention_policy_dispatch != "auto":
            choice("thd_attention_policy_dispatch", thd_attention_policy_dispatch, DISPATCHES)
        qkv_format = self.qkv_format if qkv_format is None else qkv_format
        if thd_attention_policies is not None:
            check_policy_call(
                qkv_format,
                attn_mask_type=attn_mask_type,
                window_size=window_size,
                attention_mask=attention_mask,
                inference_params=inference_params,
            )
            attn_mask_type = "padding"  # until each policy gives its own
        elif window_size is None and self.window_size[0] != -1:
            window_size = self.window_size
        if bottom_right_diagonal is None:
            bottom_right_diagonal = self.bottom_right_diagonal
        scalars = {
            "qkv_format": qkv_format,
            "attn_mask_type": self.attn_mask_type if attn_mask_type is None else attn_mask_type,
            "attention_type": self.attention_type,
            "window_size": window_size,
            "bottom_right_diagonal": bottom_right_diagonal,
            "max_seqlen_q": max_seqlen_q,
            "max_seqlen_kv": max_seqlen_kv,
            "core_attention_bias_type": core_attention_bias_type,
            "attention_dropout": self.attention_dropout if self.training else 0.0,
            "softcap": self.softcap if softcap is None else softcap,
            "qkv_interleave_dim": qkv_interleave_dim,
            "fp8": fp8,
            "layer": (
                self.hidden_size_per_attention_head_k,
                self.hidden_size_per_attention_head_v,
                self.num_attention_heads,
                self.num_gqa_groups_per_partition,
                self.tp_size,
                None if self.tp_group is None else self._tp_rank,
                self.softmax_type,
            ),
            "fixed": (
                self.softmax_scale,
                self.return_max_logit,
                self.backend,
                self.precise,
                self.batch_invariant,
            ),
        }
        tensors = {
            "query_layer": query_layer,
            "key_layer": key_layer,
            "value_layer": value_layer,
            "qkv_layer": qkv_layer,
            "kv_layer": kv_layer,
            "attention_mask": attention_mask,
            "cu_seqlens_q": cu_seqlens_q,
            "cu_seqlens_kv": cu_seqlens_kv,
            "cu_seqlens_q_padded": cu_seqlens_q_padded,
            "cu_seqlens_kv_padded": cu_seqlens_kv_padded,
            "core_attention_bias": core_attention_bias,
            "alibi_slopes": alibi_slopes,
            "softmax_offset": self.softmax_offset,
        }
        if score_mod or score_mod_bprop or score_mod_tensors or score_mod_bprop_tensors:
            if score_fn is not None:
                raise ValueError("score_fn is set; expected None with score_mod and its tensors")
            callbacks = score_mod, score_mod_tensors, score_mod_bprop, score_mod_bprop_tensors
            add_score_mod(scalars, tensors, self._first_head(), *callbacks)
        elif score_fn is not None:
            add_score_fn(scalars, tensors, score_fn, self._first_head())
        policies = thd_attention_policies
        if self.cp_group is not None or self._forks_generator():
            result = self._attend_uncompiled(scalars, tensors, inference_params, policies)
        elif inference_params is not None or policies is not None:
            result = self._attend_with_state(scalars, tensors, inference_params, policies)
        else:
            try:
                result = attend(
                    check_layer_call, scalars, tensors, qkv_format == "bshd", self._record
                )
            except Traced as traced:
                return traced.as_call_of(self, tensors | scalars)
        out, _, max_logit = result
        return (out, max_logit) if self.return_max_logit else out

    def _attend_with_state(self, scalars: Any, tensors: Any, cache: Any, policies: Any) -> Any:
        """For calls with a key-value cache, policies, other ranks or a tracker's random state."""
        shards = 1 if self.cp_group is None else shard_count(self.cp_group)
        if shards > 1 and policies is not None:
            raise ValueError("cp_group is set; expected None with thd_attention_policies")
        if shards > 1 and cache is not None:
            raise ValueError("inference_params is set; expected no cp_group")
        if cache is not None:
            if not isinstance(cache, InferenceParams):
                raise TypeError(
                    f"inference_params is {cache!r}; expected a te_attn.InferenceParams"
                )
            scalars["cached_sequences"] = cache.max_batch_size
        scalars["shards"] = shards
        operands, options = check_only(check_layer_call, scalars, tensors, self._record)
        if self._forks_generator():
            assert self.get_rng_state_tracker is not None
            with self.get_rng_state_tracker().fork():
                operands = operands._replace(seed=draw_seed(operands.q))
        if policies is not None:
            return attend_by_policy(policies, operands, options, self._record)
        if cache is not None:
            return attend_cached(cache, self.layer_number, operands, options, self._record)
        if shards > 1:
            return attend_sharded(operands, options, self.cp_group, self.cp_comm_type, self._record)
        return attend_checked(operands, options, self._record)

    # A tracker or an exchange breaks the graph, and torch 2.11 and earlier fail to carry checked
    # arguments across a break.
    _attend_uncompiled = never_compiled(_attend_with_state)

    def _first_head(self) -> int:
        return self._tp_rank * (self.num_attention_heads // self.tp_size)

    def _forks_generator(self) -> bool:
        has_tracker = self.get_rng_state_tracker is not None and not self.sequence_parallel
        return has_tracker and self.training and bool(self.attention_dropout)

    def reset_parameters(self) -> None:
        """Set a learnable sink back to zero, as after `to_empty`."""
        if self.softmax_offset is not None:
            torch.nn.init.zeros_(self.softmax_offset)

    def get_extra_state(self) -> Tensor:
        """Empty, as Transformer Engine's is without FP8, so checkpoints go both ways."""
        return torch.empty(0, dtype=torch.uint8, device="cpu")

    def set_extra_state(self, state: Any) -> None:
        """Ignore Transformer Engine's FP8 state, which is never unpickled."""

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *rest: Any, **named: Any
    ) -> None:
        # `state_dict` is torch's own shallow copy.
        state_dict.setdefault(prefix + "_extra_state", None)
        state_dict.pop(prefix + "fused_attention._extra_state", None)
        super()._load_from_state_dict(state_dict, prefix, *rest, **named)

    def extra_repr(self) -> str:
        channels = (self.hidden_size_per_attention_head_k, self.hidden_size_per_attention_head_v)
        return (
            f"num_attention_heads={self.num_attention_heads}, kv_channels={channels}, "
            f"num_gqa_groups={self.num_gqa_groups}, qkv_format={self.qkv_format!r}, "
            f"attn_mask_type={self.attn_mask_type!r}"
        )
