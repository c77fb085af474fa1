"""What a cache holds for each token. Each size and descale is one value, or one for each layer."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch
from torch import Tensor

from te_attn._torch.arguments.scalars import integer, real

T = TypeVar("T")
ByLayer: TypeAlias = T | Mapping[int, T]
Descale = tuple[float, ...]  # one for all heads, or one for each


class Geometry(NamedTuple):
    heads: ByLayer[int]
    widths: tuple[ByLayer[int], ByLayer[int]]  # of the keys and of the values
    dtype: torch.dtype
    device: torch.device
    descales: tuple[ByLayer[Descale], ByLayer[Descale]] | None = None  # of an e4m3 cache
    values_in_keys: bool = False

    def shapes(self, layer: int) -> list[tuple[int, int]]:
        """Of one token's keys, and of its values."""
        heads = _of_layer("num_heads_kv", self.heads, layer)
        key = _of_layer("head_dim_k", self.widths[0], layer)
        value = _of_layer("head_dim_v", self.widths[1], layer)
        if self.values_in_keys and value > key:
            raise ValueError(f"head_dim_v is {value}; values_in_keys expects at most {key}")
        return [(heads, key), (heads, value)]

    def make_descales(self, layer: int) -> tuple[Tensor, ...]:
        """float32 [1, 1 or heads], for the keys and for the values; or nothing."""
        if self.descales is None:
            return ()
        heads, tensors = _of_layer("num_heads_kv", self.heads, layer), []
        for name, given in zip(("k_descale", "v_descale"), self.descales, strict=True):
            values = _of_layer(name, given, layer)
            if len(values) not in (1, heads):
                raise ValueError(
                    f"{name} has {len(values)} values for layer {layer}; expected 1, or {heads}: "
                    "one for each key head"
                )
            tensors.append(torch.tensor([values], dtype=torch.float32, device=self.device))
        return tuple(tensors)


def read_size(name: str, given: Any) -> ByLayer[int]:
    return _read_by_layer(name, given, lambda label, size: integer(label, size, 1))


def read_descale(name: str, given: Any) -> ByLayer[Descale]:
    return _read_by_layer(name, 1.0 if given is None else given, _descale)


def _read_by_layer(name: str, given: Any, read: Callable[[str, Any], T]) -> ByLayer[T]:
    if isinstance(given, Mapping):
        return {layer: read(f"{name}[{layer!r}]", value) for layer, value in given.items()}
    return read(name, given)


def _descale(name: str, given: Any) -> Descale:
    values = given.tolist() if hasattr(given, "tolist") else given
    values = values if isinstance(values, (list, tuple)) else [values]
    limits, expected = torch.finfo(torch.float32), "a positive number, or one for each key head"
    return tuple(real(name, x, limits.tiny, limits.max, expected) for x in values)


def _of_layer(name: str, given: ByLayer[T], layer: int) -> T:
    if not isinstance(given, Mapping):
        return given
    if layer not in given:
        raise ValueError(f"{name} has layers {list(given)}; expected layer_number {layer} too")
    return given[layer]
