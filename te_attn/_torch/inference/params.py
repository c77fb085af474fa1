"""Transformer Engine's `InferenceParams`: the state of a batch of sequences being decoded."""

from __future__ import annotations

import operator
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Mapping
from itertools import accumulate, pairwise, repeat
from typing import Any

import torch
from torch import Tensor

from te_attn._core.options import FORMATS
from te_attn._torch.arguments.qkv import E4M3
from te_attn._torch.arguments.scalars import choice, integer
from te_attn._torch.indexing import indexed
from te_attn._torch.inference.append import Tokens, append
from te_attn._torch.inference.cache import PagedCache, UnpagedCache, host_tensor
from te_attn._torch.inference.geometry import ByLayer, Geometry, read_descale, read_size

_UNQUANTIZED = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class InferenceParams:
    """A key-value cache for every layer of a model.

    Call `pre_step` once for each step of the model, then pass this object and only the new tokens
    to each `DotProductAttention`. The arguments are Transformer Engine's, and `device`, which
    defaults to the current GPU if there is one. `total_num_pages` may be fewer than the longest
    batch would need.

    With `dtype=torch.float8_e4m3fn`, what is stored is the keys over `k_descale` and the values
    over `v_descale`. Each is a number or one for each head, and 1 by default. These two,
    `num_heads_kv` and both head sizes may also be dicts by `layer_number`.

    `values_in_keys` is for latent attention, where each value is the start of its key and is
    stored only as that.
    """

    def __init__(
        self,
        max_batch_size: int,
        max_sequence_length: int,
        num_heads_kv: ByLayer[int] | None = None,
        head_dim_k: ByLayer[int] | None = None,
        dtype: torch.dtype | None = None,
        head_dim_v: ByLayer[int] | None = None,
        is_paged: bool = False,
        total_num_pages: int | None = None,
        page_size: int | None = None,
        max_ctx_len: int | None = None,
        qkv_format: str = "bshd",
        custom_cache_manager: None = None,
        *,
        device: torch.device | str | None = None,
        k_descale: Any = None,
        v_descale: Any = None,
        values_in_keys: bool = False,
    ) -> None:
        if custom_cache_manager is not None:
            raise ValueError("custom_cache_manager is set; expected None, as is_paged chooses one")
        if dtype not in (*_UNQUANTIZED, E4M3):
            raise TypeError(
                f"dtype is {dtype!r}; expected a floating-point torch.dtype of 16 bits or more, "
                "or torch.float8_e4m3fn"
            )
        if values_in_keys and v_descale is not None:
            raise ValueError("v_descale is given; expected None, as values_in_keys uses k_descale")
        v_descale = k_descale if values_in_keys else v_descale
        self._descales, self._values_in_keys = None, bool(values_in_keys)
        if dtype == E4M3:
            self._descales = (
                read_descale("k_descale", k_descale),
                read_descale("v_descale", v_descale),
            )
        elif k_descale is not None or v_descale is not None:
            raise ValueError(f"k_descale or v_descale is given; expected dtype={E4M3}, not {dtype}")
        self.max_batch_size = integer("max_batch_size", max_batch_size, 1)
        self.max_sequence_length = integer("max_sequence_length", max_sequence_length, 1)
        self.num_heads_kv = read_size("num_heads_kv", num_heads_kv)
        self.head_dim_k = read_size("head_dim_k", head_dim_k)
        self.head_dim_v = read_size("head_dim_v", head_dim_k if head_dim_v is None else head_dim_v)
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
        if "_starts" not in state:  # of release 0.1.0
            del vars(self)["_padded_slots"], vars(self)["_packed_slots"]
            self._starts = (self.cu_seqlens_kv - self.cu_seqlens_q).diff()
            self._descales, self._values_in_keys = None, False
            self.cache_manager.upgrade(self.sequences)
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
        new = list(step_dict.values())
        if set(map(type, new)) != {int} or min(new) < 0:
            new = [integer(f"step_dict[{key!r}]", count, 0) for key, count in step_dict.items()]
        cached = list(map(self.sequences.get, step_dict, repeat(0)))
        totals = OrderedDict(zip(step_dict, map(operator.add, cached, new), strict=True))
        self._check_room(totals, new)
        self.cache_manager.arrange(self.sequences, totals)
        self.sequences, self._new_tokens, self._has_history = totals, new, any(cached)
        self._layer_users.clear()

        unused = [0] * (self.max_batch_size - len(new))
        for target, values in (
            (self.cu_seqlens_q, accumulate([0, *new, *unused])),
            (self.cu_seqlens_kv, accumulate([0, *map(operator.add, cached, new), *unused])),
            (self._starts, cached + unused),
        ):
            target.copy_(host_tensor(list(values)), non_blocking=True)

    def truncate(self, sequence: Hashable, length: int, *, keep: Iterable[int] = ()) -> None:
        """Between steps, forget a sequence's tokens from position `length` on.

        Those at the increasing positions in `keep`, such as the accepted path through a tree,
        stay: they move down to follow the first `length`. If this raises, nothing has changed.
        """
        end, length = self._length_of(sequence), integer("length", length, 0)
        if length > end:
            raise ValueError(f"length is {length}; sequence {sequence!r} has only {end} tokens")
        kept = [integer("a position in keep", at, 0) for at in keep]
        if any(first >= second for first, second in pairwise([length - 1, *kept, end])):
            raise ValueError(
                f"keep is {kept}; expected increasing positions from {length} to {end - 1}"
            )
        if moves := {to: at for to, at in enumerate(kept, length) if to != at}:
            self.cache_manager.move_tokens(self.sequences, sequence, moves)
        self.cache_manager.truncate(sequence, length + len(kept))
        self.sequences[sequence], self._new_tokens = length + len(kept), []

    def fork(self, sequence: Hashable, new_sequence: Hashable) -> None:
        """Between steps, start `new_sequence` with the tokens of `sequence`.

        Pages are shared until one of the two writes to them. An unpaged cache copies the tokens in
        the next `pre_step`. Like any sequence, the new one finishes if that step leaves it out.
        """
        length = self._length_of(sequence)
        if new_sequence in self.sequences:
            raise ValueError(f"sequence {new_sequence!r} is running; expected a new id for a fork")
        self.cache_manager.fork(self.sequences, sequence, new_sequence)
        self.sequences[new_sequence], self._new_tokens = length, []

    def get_seqlens_pre_step(self) -> Tensor:
        """int32 [max_batch_size]: the tokens cached before this step, for position embeddings."""
        return self._starts.clone()

    def step(
        self, layer_number: int, new_k: Tensor, new_v: Tensor, qkv_format: str
    ) -> tuple[Tensor, Tensor, Tensor, Tensor, int, str]:
        """Append this step's keys and values to a layer's cache. The attention module calls this.

        Returns both caches, both cumulative lengths, `max_sequence_length` and the format's name.
        """
        qkv_format = choice("qkv_format", qkv_format, FORMATS)
        key_shape, value_shape = self.cache_manager.geometry.shapes(layer_number)
        self._check_tensor("key_layer", new_k, key_shape, qkv_format)
        self._check_tensor("value_layer", new_v, value_shape, qkv_format)
        if new_k.dtype != new_v.dtype or new_k.shape[:-2] != new_v.shape[:-2]:
            raise ValueError(
                f"key_layer is {new_k.dtype} {list(new_k.shape)} and value_layer {new_v.dtype} "
                f"{list(new_v.shape)}; expected the same dtype and tokens"
            )
        if self._values_in_keys and not _starts_alike(new_k, new_v):
            raise ValueError(
                "value_layer is a tensor of its own; values_in_keys expects the view "
                f"key_layer[..., :{value_shape[1]}]"
            )
        if qkv_format == "sbhd":
            new_k, new_v = new_k.transpose(0, 1), new_v.transpose(0, 1)
        self._check_extent(new_k.shape[:-2])
        self.allocate_memory(layer_number)

        if is_packed := qkv_format == "thd":
            new_k, new_v = new_k[None], new_v[None]
        pages = self.cache_manager.pages_of(layer_number)
        append(pages, Tokens(new_k, new_v, self._starts, self.cu_seqlens_q, is_packed))
        keys, values = pages.k, pages.v
        name = "bshd" if qkv_format == "bshd" else f"{qkv_format}_2bshd"
        return keys, values, self.cu_seqlens_q, self.cu_seqlens_kv, self.max_sequence_length, name

    def convert_paged_to_nonpaged(self, layer_number: int) -> tuple[Tensor, ...]:
        """A layer's keys and values as [max_batch_size, max_sequence_length, heads, d].

        Rows past a sequence's length hold leftovers.
        """
        tensors, table = self.cache_manager.cache[layer_number], self.cache_manager.page_table
        if table is None:
            return tensors
        lacking = -(-self.max_sequence_length // self.cache_manager.page_size) - table.size(1)
        table = torch.nn.functional.pad(table, (0, lacking))
        by_sequence = (indexed(pages, table).flatten(1, 2) for pages in tensors)
        return tuple(rows[:, : self.max_sequence_length] for rows in by_sequence)

    def _length_of(self, sequence: Hashable) -> int:
        if sequence not in self.sequences:
            raise ValueError(f"sequence {sequence!r} is not running; expected one of the last step")
        return self.sequences[sequence]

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
        self.cu_seqlens_q = torch.zeros(self.max_batch_size + 1, dtype=torch.int32, device=device)
        self.cu_seqlens_kv = torch.zeros_like(self.cu_seqlens_q)
        self._starts = torch.zeros_like(self.cu_seqlens_q[1:])  # tokens cached before the step
        self.device = self.cu_seqlens_q.device

    def _geometry(self) -> Geometry:
        widths = (self.head_dim_k, self.head_dim_v)
        return Geometry(
            self.num_heads_kv, widths, self.dtype, self.device, self._descales, self._values_in_keys
        )

    def _make_cache(self, pages: int | None, page_size: int | None) -> PagedCache | UnpagedCache:
        geometry = self._geometry()
        if not self.is_paged:
            return UnpagedCache(self.max_batch_size, self.max_sequence_length, geometry)
        page_size = integer("page_size", page_size, 1)
        columns = -(-self.max_sequence_length // page_size)
        enough = self.max_batch_size * columns
        pages = enough if pages is None else integer("total_num_pages", pages, 1)
        return PagedCache(pages, page_size, geometry, (self.max_batch_size, min(columns, pages)))

    def _check_room(self, totals: Mapping[Hashable, int], new: list[int]) -> None:
        if len(totals) > self.max_batch_size:
            raise RuntimeError(
                f"the cache is full: step_dict has {len(totals)} sequences, and max_batch_size is "
                f"{self.max_batch_size}. Nothing was changed"
            )
        if (longest := max(totals.values(), default=0)) > self.max_sequence_length:
            sequence = next(name for name, total in totals.items() if total == longest)
            raise RuntimeError(
                f"the cache is full: sequence {sequence!r} would have {longest} tokens, and "
                f"max_sequence_length is {self.max_sequence_length}. Nothing was changed"
            )
        if max(new, default=0) > self._longest_step:
            raise ValueError(
                f"step_dict has a step of {max(new)} tokens, and max_ctx_len is {self.max_ctx_len}"
            )

    def _check_tensor(
        self, name: str, tensor: Tensor, shape: tuple[int, int], qkv_format: str
    ) -> None:
        if tensor.dim() != len(qkv_format) or tensor.shape[-2:] != shape:
            raise ValueError(
                f"{name} has shape {list(tensor.shape)}; the cache expects {qkv_format} with "
                f"{shape[0]} heads of size {shape[1]}"
            )
        dtypes = _UNQUANTIZED if self.dtype == E4M3 else (self.dtype,)
        if tensor.dtype not in dtypes or tensor.device != self.device:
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
                "no step is under way: call pre_step before each step of the model, and after "
                "any truncate or fork"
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


def _starts_alike(keys: Tensor, values: Tensor) -> bool:
    """A compiled graph has no addresses, and is trusted."""
    if torch.compiler.is_compiling():
        return True
    return keys.data_ptr() == values.data_ptr() and keys.stride() == values.stride()
