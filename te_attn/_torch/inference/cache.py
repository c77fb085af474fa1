"""Where each sequence's keys and values are kept."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from te_attn._torch.arguments.scalars import tensor

Lengths = Mapping[Hashable, int]  # tokens of each sequence, in the order of the batch


class Geometry(NamedTuple):
    """What a cache holds for each token."""

    heads: int
    widths: tuple[int, int]  # of the keys and of the values
    dtype: torch.dtype
    device: torch.device


class Cache(ABC):
    """Keys and values [pages, page_size, heads, d] of every layer. Their addresses never change."""

    def __init__(self, pages: int, page_size: int, geometry: Geometry) -> None:
        self.pages, self.page_size, self.geometry = pages, page_size, geometry
        self._slots: dict[int, tuple[Tensor, ...]] = {}
        # Padding is written to one hidden slot, so an append has the same shape for any lengths.
        self.spare_slot = pages * page_size

    def __setstate__(self, state: dict[str, Any]) -> None:
        # The first release also stored views of the slots, which pickle turns into copies.
        vars(self).update({name: state[name] for name in state.keys() - {"cache", "device"}})

    @property
    def device(self) -> torch.device:
        return self.geometry.device

    @property
    def cache(self) -> MutableMapping[int, tuple[Tensor, ...]]:
        """Each layer's keys and values. Assigning to a layer copies into them."""
        return _Layers(self)

    @cache.setter
    def cache(self, layers: Mapping[int, tuple[Tensor, ...]]) -> None:
        self.cache.update(layers)
        for layer in self._slots.keys() - layers.keys():
            del self._slots[layer]

    def has(self, layer: int) -> bool:
        return layer in self._slots

    def allocate(self, layer: int) -> None:
        heads, widths, dtype, device = self.geometry
        with torch.inference_mode(False):  # or it could be updated in that mode only
            self._slots[layer] = tuple(
                torch.zeros(self.spare_slot + 1, heads, width, dtype=dtype, device=device)
                for width in widths
            )

    def replace(self, layer: int, tensors: Sequence[Tensor]) -> None:
        heads, widths, dtype, _ = self.geometry
        expected = [([self.pages, self.page_size, heads, width], dtype) for width in widths]
        given = [(list(tensor(f"cache[{layer}]", x).shape), x.dtype) for x in tensors]
        if given != expected:
            raise ValueError(f"cache[{layer}] is assigned {given}; expected {expected}")
        copies = [x.detach().clone() for x in tensors]  # they may be views of their targets
        if not self.has(layer):
            self.allocate(layer)
        for target, copy in zip(self.view(layer), copies, strict=True):
            target.copy_(copy)

    def view(self, layer: int) -> tuple[Tensor, ...]:
        """Never stored: pickle does not keep aliases, and a compiled step must have none."""
        return tuple(x[:-1].unflatten(0, (self.pages, -1)) for x in self._slots[layer])

    def write(self, layer: int, slots: Tensor, keys: Tensor, values: Tensor) -> None:
        for target, new in zip(self._slots[layer], (keys, values), strict=True):
            target.index_put_((slots,), new.detach())

    @abstractmethod
    def arrange(self, before: Lengths, after: Lengths) -> Tensor:
        """Make room for `after`, or raise with nothing changed. Returns the host page table."""


class _Layers(MutableMapping[int, tuple[Tensor, ...]]):
    def __init__(self, owner: Cache) -> None:
        self._owner = owner

    def __getitem__(self, layer: int) -> tuple[Tensor, ...]:
        return self._owner.view(layer)

    def __setitem__(self, layer: int, tensors: Sequence[Tensor]) -> None:
        self._owner.replace(layer, tensors)

    def __delitem__(self, layer: int) -> None:
        del self._owner._slots[layer]

    def __iter__(self) -> Iterator[int]:
        return iter(self._owner._slots)

    def __len__(self) -> int:
        return len(self._owner._slots)


class UnpagedCache(Cache):
    """One page for each row of the batch. A sequence's contents follow it when its row changes."""

    page_table = None

    def arrange(self, before: Lengths, after: Lengths) -> Tensor:
        old_rows = {sequence: row for row, sequence in enumerate(before)}
        moves = [
            (old_rows[sequence], row, before[sequence])
            for row, sequence in enumerate(after)
            if old_rows.get(sequence, row) != row
        ]
        if moves:
            sources, targets, lengths = zip(*moves, strict=True)
            source, target = torch.tensor([sources, targets]).to(self.device, non_blocking=True)
            for layer in self.cache.values():
                for stored in layer:
                    used = stored[:, : max(lengths)]
                    used[target] = used[source]
        return torch.arange(len(after))[:, None]


class PagedCache(Cache):
    """A pool of pages, handed out as sequences grow. Nothing is ever moved."""

    def __init__(
        self, pages: int, page_size: int, geometry: Geometry, table_shape: tuple[int, int]
    ) -> None:
        super().__init__(pages, page_size, geometry)
        self.page_table = torch.zeros(table_shape, dtype=torch.int32, device=self.device)
        self._free = list(reversed(range(pages)))
        self._owned: dict[Hashable, list[int]] = {}

    def arrange(self, before: Lengths, after: Lengths) -> Tensor:
        counts = {sequence: -(-length // self.page_size) for sequence, length in after.items()}
        if sum(counts.values()) > self.pages:
            raise RuntimeError(
                f"the cache is full: this step needs {sum(counts.values())} pages of "
                f"{self.page_size} tokens, and total_num_pages is {self.pages}. Nothing was "
                "changed; finish a sequence or take fewer tokens"
            )
        for sequence in before:
            if sequence not in after:
                self._free += self._owned.pop(sequence)
        table = torch.zeros(self.page_table.shape, dtype=torch.int32)
        for row, (sequence, count) in enumerate(counts.items()):
            owned = self._owned.setdefault(sequence, [])
            owned += [self._free.pop() for _ in range(count - len(owned))]
            table[row, :count] = torch.tensor(owned, dtype=torch.int32)
        self.page_table.copy_(table, non_blocking=True)
        return table[: len(after)]
