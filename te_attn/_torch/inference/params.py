"""Transformer Engine's `InferenceParams`: the state of a batch of sequences being decoded."""

from __future__ import annotations

import operator
from collections import OrderedDict
from collections.abc import Hashable, Mapping
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from te_attn._core.options import FORMATS
from te_attn._torch.arguments.scalars import choice, integer
from te_attn._torch.inference.cache import Geometry, PagedCache, UnpagedCache


class InferenceParams:
    """A key-value cache for every layer of a model.

    Call `pre_step` once for each step of the model, then pass this object and only the new tokens
    to each `DotProductAttention`. The arguments are Transformer Engine's, and `device`, which
    defaults to the current GPU if there is one. `total_num_pages` may be fewer than the longest
    batch would need.
    """

    def __init__(
        self,
        max_batch_size: int,
        max_sequence_length: int,
        num_heads_kv: int | None = None,
        head_dim_k: int | None = None,
        dtype: torch.dtype | None = None,
        head_dim_v: int | None = None,
        is_paged: bool = False,
        total_num_pages: int | None = None,
        page_size: int | None = None,
        max_ctx_len: int | None = None,
        qkv_format: str = "bshd",
        custom_cache_manager: None = None,
        *,
        device: torch.device | str | None = None,
    ) -> None:
        if custom_cache_manager is not None:
            raise ValueError("custom_cache_manager is set; expected None, as is_paged chooses one")
        if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
            raise TypeError(f"dtype is {dtype!r}; expected a floating-point torch.dtype")
        self.max_batch_size = integer("max_batch_size", max_batch_size, 1)
        self.max_sequence_length = integer("max_sequence_length", max_sequence_length, 1)
        self.num_heads_kv = integer("num_heads_kv", num_heads_kv, 1)
        self.head_dim_k = integer("head_dim_k", head_dim_k, 1)
        self.head_dim_v = integer("head_dim_v", head_dim_k if head_dim_v is None else head_dim_v, 1)
        self.max_ctx_len = None if max_ctx_len is None else integer("max_ctx_len", max_ctx_len, 1)
        self.dtype, self.is_paged = dtype, is_paged
        self.qkv_format = choice("qkv_format", qkv_format, FORMATS)
        self._longest_step = self.max_sequence_length
        if self.qkv_format == "thd" and self.max_ctx_len is not None:
            self._longest_step = self.max_ctx_len
        self.sequences: OrderedDict[Hashable, int] = OrderedDict()  # lengths after this step
        self._new_tokens: list[int] = []
        self._has_history = False
        self._layer_users: dict[int, object] = {}
        if device is None:
            device = "cuda" if torch.cuda.is_available() else "cpu"
        with torch.inference_mode(False):
            self._allocate_tables(torch.device(device))
            self.cache_manager = self._make_cache(total_num_pages, page_size)
        self.reset()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy may serve other modules, and `torch.load` may have moved its tensors."""
        vars(self).update(state, _layer_users={}, device=state["cu_seqlens_q"].device)
        self.cache_manager.geometry = self._geometry()

    @property
    def batch_size(self) -> int:
        """The number of sequences in this step."""
        return len(self.sequences)

    def allocate_memory(self, layer_number: int) -> None:
        """Allocate a layer's cache, unless it has one. A layer's first step also does this."""
        if self.cache_manager.has(layer_number):
            return
        if self._has_history:
            raise RuntimeError(
                f"layer {layer_number} has no cache, so it missed the running sequences' earlier "
                "tokens; every layer must take part from the first step, or after reset()"
            )
        self.cache_manager.allocate(layer_number)

    def reset(self) -> None:
        """Forget all sequences, and keep the memory."""
        self.pre_step({})

    def pre_step(self, step_dict: Mapping[Any, int]) -> None:
        """Begin a step. `step_dict` gives each sequence's new tokens, in the order of the batch.

        Unknown sequences start and absent ones finish. If this raises, nothing has changed.
        """
        if not isinstance(step_dict, Mapping):
            raise TypeError(
                f"step_dict is {step_dict!r}; expected a dict of new tokens by sequence"
            )
        new = [integer(f"step_dict[{key!r}]", count, 0) for key, count in step_dict.items()]
        cached = [self.sequences.get(sequence, 0) for sequence in step_dict]
        totals = OrderedDict(zip(step_dict, map(operator.add, cached, new), strict=True))
        self._check_room(totals, new)
        page_table = self.cache_manager.arrange(self.sequences, totals)
        self.sequences, self._new_tokens, self._has_history = totals, new, any(cached)
        self._layer_users.clear()

        unused = [0] * (self.max_batch_size - len(new))
        for target, lengths in ((self.cu_seqlens_q, new), (self.cu_seqlens_kv, totals.values())):
            sums = torch.tensor([0, *accumulate([*lengths, *unused])], dtype=torch.int32)
            target.copy_(sums, non_blocking=True)
        self._assign_slots(page_table, cached, new)

    def get_seqlens_pre_step(self) -> Tensor:
        """int32 [max_batch_size]: the tokens cached before this step, for position embeddings."""
        return (self.cu_seqlens_kv - self.cu_seqlens_q).diff()

    def step(
        self, layer_number: int, new_k: Tensor, new_v: Tensor, qkv_format: str
    ) -> tuple[Tensor, Tensor, Tensor, Tensor, int, str]:
        """Append this step's keys and values to a layer's cache. The attention module calls this.

        Returns both caches, both cumulative lengths, `max_sequence_length` and the format's name.
        """
        qkv_format = choice("qkv_format", qkv_format, FORMATS)
        self._check_tensor("key_layer", new_k, self.head_dim_k, qkv_format)
        self._check_tensor("value_layer", new_v, self.head_dim_v, qkv_format)
        if qkv_format == "sbhd":
            new_k, new_v = new_k.transpose(0, 1), new_v.transpose(0, 1)
        self._check_extent(new_k.shape[:-2])
        self.allocate_memory(layer_number)

        slots = self._packed_slots if qkv_format == "thd" else self._padded_slots
        shared = tuple(slice(min(slots.shape[i], new_k.shape[i])) for i in range(slots.dim()))
        self.cache_manager.write(layer_number, slots[shared], new_k[shared], new_v[shared])
        keys, values = self.cache_manager.view(layer_number)
        name = "bshd" if qkv_format == "bshd" else f"{qkv_format}_2bshd"
        return keys, values, self.cu_seqlens_q, self.cu_seqlens_kv, self.max_sequence_length, name

    def convert_paged_to_nonpaged(self, layer_number: int) -> tuple[Tensor, ...]:
        """A layer's keys and values as [max_batch_size, max_sequence_length, heads, d].

        Rows past a sequence's length hold leftovers.
        """
        tensors, table = self.cache_manager.cache[layer_number], self.cache_manager.page_table
        if table is None:
            return tensors
        return tuple(x[table].flatten(1, 2)[:, : self.max_sequence_length] for x in tensors)

    def _claim_layer(self, layer_number: int, module: object) -> None:
        if torch.compiler.is_compiling():
            return
        if self._layer_users.setdefault(layer_number, module) is not module:
            raise ValueError(
                f"two modules with layer_number={layer_number} would overwrite each other's cache; "
                "give each DotProductAttention its own layer_number"
            )

    def _allocate_tables(self, device: torch.device) -> None:
        """Steps update these in place, so a captured CUDA graph sees the new values."""
        batch, length = self.max_batch_size, self.max_sequence_length
        self.cu_seqlens_q = torch.zeros(batch + 1, dtype=torch.int32, device=device)
        self.cu_seqlens_kv = torch.zeros_like(self.cu_seqlens_q)
        self.device = self.cu_seqlens_q.device
        # Where each row of the new keys goes, for dense and for packed input.
        self._padded_slots = torch.zeros(batch, length, dtype=torch.int64, device=device)
        self._packed_slots = torch.zeros(batch * length, dtype=torch.int64, device=device)

    def _geometry(self) -> Geometry:
        widths = (self.head_dim_k, self.head_dim_v)
        return Geometry(self.num_heads_kv, widths, self.dtype, self.device)

    def _make_cache(self, pages: int | None, page_size: int | None) -> PagedCache | UnpagedCache:
        if not self.is_paged:
            return UnpagedCache(self.max_batch_size, self.max_sequence_length, self._geometry())
        page_size = integer("page_size", page_size, 1)
        columns = -(-self.max_sequence_length // page_size)
        enough = self.max_batch_size * columns
        pages = enough if pages is None else integer("total_num_pages", pages, 1)
        return PagedCache(pages, page_size, self._geometry(), (self.max_batch_size, columns))

    def _assign_slots(self, page_table: Tensor, cached: list[int], new: list[int]) -> None:
        cache = self.cache_manager
        self._padded_slots.fill_(cache.spare_slot)
        self._packed_slots.fill_(cache.spare_slot)
        if not any(new):
            return
        steps = torch.arange(max(new))
        is_real = steps < torch.tensor(new)[:, None]
        positions = (torch.tensor(cached)[:, None] + steps) * is_real
        pages = page_table.gather(1, positions // cache.page_size).long()
        rows = positions % cache.page_size
        slots = (pages * cache.page_size + rows).where(is_real, cache.spare_slot)
        self._padded_slots[: len(new), : max(new)].copy_(slots, non_blocking=True)
        self._packed_slots[: sum(new)].copy_(slots[is_real], non_blocking=True)

    def _check_room(self, totals: Mapping[Hashable, int], new: list[int]) -> None:
        if len(totals) > self.max_batch_size:
            raise RuntimeError(
                f"the cache is full: step_dict has {len(totals)} sequences, and max_batch_size is "
                f"{self.max_batch_size}. Nothing was changed"
            )
        for sequence, total in totals.items():
            if total > self.max_sequence_length:
                raise RuntimeError(
                    f"the cache is full: sequence {sequence!r} would have {total} tokens, and "
                    f"max_sequence_length is {self.max_sequence_length}. Nothing was changed"
                )
        if max(new, default=0) > self._longest_step:
            raise ValueError(
                f"step_dict has a step of {max(new)} tokens, and max_ctx_len is {self.max_ctx_len}"
            )

    def _check_tensor(self, name: str, tensor: Tensor, width: int, qkv_format: str) -> None:
        if tensor.dim() != len(qkv_format) or tensor.shape[-2:] != (self.num_heads_kv, width):
            raise ValueError(
                f"{name} has shape {list(tensor.shape)}; the cache expects {qkv_format} with "
                f"{self.num_heads_kv} heads of size {width}"
            )
        if (tensor.dtype, tensor.device) != (self.dtype, self.device):
            raise ValueError(
                f"{name} is {tensor.dtype} on {tensor.device}; the cache was made with "
                f"dtype={self.dtype} and device='{self.device}'"
            )

    def _check_extent(self, extent: tuple[int, ...]) -> None:
        """`extent` is [tokens] or [batch, rows]; either may leave room to spare."""
        if torch.compiler.is_compiling():  # or it would be compiled anew for each step
            return
        new = self._new_tokens
        if not new:
            raise RuntimeError(
                "no sequence is running: call pre_step before each step of the model"
            )
        if len(extent) == 1:
            fits = extent[0] >= sum(new)
        else:
            fits = len(new) <= extent[0] <= self.max_batch_size and extent[1] >= max(new)
        if not fits:
            found = f"{extent[0]} tokens" if len(extent) == 1 else "{} x {} tokens".format(*extent)
            raise ValueError(
                f"key_layer has {found}, but pre_step announced {new} new tokens for a batch of at "
                f"most {self.max_batch_size}"
            )
