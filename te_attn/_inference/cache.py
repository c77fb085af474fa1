"""Where each sequence's keys and values are kept."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping

import torch
from torch import Tensor

Lengths = Mapping[Hashable, int]  # tokens of each sequence, in the order of the batch


def locate(page_table: Tensor, positions: Tensor, page_size: int) -> tuple[Tensor, Tensor]:
    """The page and the row in it of each position [batch, n], to index a cache with."""
    return page_table.gather(1, (positions // page_size).long()).long(), positions % page_size


class Cache(ABC):
    """Keys and values [pages, page_size, heads, d] of every layer. Their addresses never change."""

    def __init__(self, pages: int, page_size: int, device: torch.device) -> None:
        self.pages, self.page_size, self.device = pages, page_size, device
        self.cache: dict[int, tuple[Tensor, ...]] = {}
        self._slots: dict[int, tuple[Tensor, ...]] = {}
        # Padding is written to one hidden slot, so an append has the same shape for any lengths.
        self.spare_slot = pages * page_size

    def allocate(self, layer: int, heads: int, widths: tuple[int, int], dtype: torch.dtype) -> None:
        with torch.inference_mode(False):  # or it could be updated in that mode only
            slots = tuple(
                torch.zeros(self.spare_slot + 1, heads, width, dtype=dtype, device=self.device)
                for width in widths
            )
            self._slots[layer] = slots
            self.cache[layer] = self.view(layer)

    def view(self, layer: int) -> tuple[Tensor, ...]:
        """As `cache[layer]`, but made afresh, so that a compiled step has no aliased inputs."""
        return tuple(x[:-1].unflatten(0, (self.pages, -1)) for x in self._slots[layer])

    def write(self, layer: int, slots: Tensor, keys: Tensor, values: Tensor) -> None:
        for target, new in zip(self._slots[layer], (keys, values), strict=True):
            target.index_put_((slots,), new.detach())

    @abstractmethod
    def arrange(self, before: Lengths, after: Lengths) -> Tensor:
        """Make room for `after`, or raise with nothing changed. Returns the host page table."""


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
                for tensor in layer:
                    used = tensor[:, : max(lengths)]
                    used[target] = used[source]
        return torch.arange(len(after))[:, None]


class PagedCache(Cache):
    """A pool of pages, handed out as sequences grow. Nothing is ever moved."""

    def __init__(
        self, pages: int, page_size: int, device: torch.device, table_shape: tuple[int, int]
    ) -> None:
        super().__init__(pages, page_size, device)
        self.page_table = torch.zeros(table_shape, dtype=torch.int32, device=device)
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
