"""Where each sequence's keys and values are kept."""

from __future__ import annotations

from abc import ABC, abstractmethod
from array import array
from collections.abc import Hashable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor

from te_attn._torch.arguments.qkv import E4M3
from te_attn._torch.arguments.scalars import tensor
from te_attn._torch.indexing import indexed
from te_attn._torch.inference.append import Pages
from te_attn._torch.inference.geometry import Geometry
from te_attn._torch.inference.page_pool import Lengths, PagePool

Slot = tuple[int, int]  # a page, and a row of it


class Cache(ABC):
    """Keys and values [pages, page_size, heads, d] of every layer. Their addresses never change."""

    page_table: Tensor | None = None

    def __init__(self, pages: int, page_size: int, geometry: Geometry) -> None:
        self.pages, self.page_size, self.geometry = pages, page_size, geometry
        self._layers: dict[int, tuple[Tensor, ...]] = {}
        self._descales: dict[int, tuple[Tensor, ...]] = {}
        # The source of each token that is yet to be moved. All sequences' moves run together.
        self._moves: dict[Slot, Slot] = {}

    def __getstate__(self) -> dict[str, Any]:
        """Plain pickle cannot load an e4m3 tensor, so it gets the bytes."""
        is_e4m3 = self.geometry.dtype == E4M3
        return vars(self) | ({"_layers": self._layers_as(torch.uint8)} if is_e4m3 else {})

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Release 0.1.0 also stored copies of what are now properties.
        vars(self).update({name: state[name] for name in state.keys() - {"cache", "device"}})
        if "_layers" in state and self.geometry.dtype == E4M3:
            self._layers = self._layers_as(E4M3)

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
        for layer in self._layers.keys() - layers.keys():
            del self._layers[layer]

    def has(self, layer: int) -> bool:
        return layer in self._layers

    def allocate(self, layer: int) -> None:
        dtype, device = self.geometry.dtype, self.device
        with torch.inference_mode(False):  # or it could be updated in that mode only
            self._descales[layer] = self.geometry.make_descales(layer)
            self._layers[layer] = tuple(
                torch.zeros(self.pages, self.page_size, *shape, dtype=dtype, device=device)
                for shape in self.geometry.shapes(layer)[: 1 if self.geometry.values_in_keys else 2]
            )

    def replace(self, layer: int, tensors: Sequence[Tensor]) -> None:
        shapes, dtype = self.geometry.shapes(layer), self.geometry.dtype
        expected = [([self.pages, self.page_size, *shape], dtype) for shape in shapes]
        given = [(list(tensor(f"cache[{layer}]", x).shape), x.dtype) for x in tensors]
        if given != expected:
            raise ValueError(f"cache[{layer}] is assigned {given}; expected {expected}")
        copies = [x.detach().clone() for x in tensors]  # they may be views of their targets
        if not self.has(layer):
            self.allocate(layer)
        for target, copy in zip(self.cache[layer], copies, strict=True):
            target.copy_(copy)

    def pages_of(self, layer: int) -> Pages:
        keys, values = self._layers[layer][0], self._layers[layer][-1]
        if self.geometry.values_in_keys:  # never stored, as pickle does not keep aliases
            values = keys[..., : self.geometry.shapes(layer)[1][1]]
        return Pages(keys, values, self.page_table, *self._descales.get(layer, ()))

    def move_tokens(self, before: Lengths, sequence: Hashable, moves: Mapping[int, int]) -> None:
        """`moves` gives the position that each position's token is to come from."""
        pages, size = self._pages_to_change(before, sequence, moves), self.page_size
        slot = {at: (pages[at // size], at % size) for at in (*moves, *moves.values())}
        self._moves |= {slot[to]: self._moves.get(slot[at], slot[at]) for to, at in moves.items()}

    def finish_moves(self) -> None:
        if self._moves:
            slots = torch.tensor([[*self._moves], [*self._moves.values()]])
            targets, sources = slots.mT
            self._copy(tuple(self._upload(sources)), tuple(self._upload(targets)))
            self._moves = {}

    def upgrade(self, sequences: Lengths) -> None:
        """From what release 0.1.0 stored: each layer's slots in one row, and a spare one."""
        self._layers = {
            layer: tuple(x[:-1].unflatten(0, (self.pages, -1)) for x in slots)
            for layer, slots in vars(self).pop("_slots").items()
        }
        self._descales, self._moves = {}, {}

    @abstractmethod
    def arrange(self, before: Lengths, after: Lengths) -> None:
        """Make room for `after`, or raise with nothing changed."""

    @abstractmethod
    def fork(self, before: Lengths, parent: Hashable, child: Hashable) -> None: ...

    @abstractmethod
    def truncate(self, sequence: Hashable, length: int) -> None: ...

    @abstractmethod
    def _pages_to_change(
        self, before: Lengths, sequence: Hashable, positions: Iterable[int]
    ) -> Sequence[int]:
        """All of a sequence's pages. Raises if another sequence shares one of these positions."""

    def _layers_as(self, dtype: torch.dtype) -> dict[int, tuple[Tensor, ...]]:
        return {layer: tuple(x.view(dtype) for x in pair) for layer, pair in self._layers.items()}

    def _copy(self, source: Any, target: Any) -> None:
        """In every layer. All sources are read before any target is written."""
        for layer in self._layers.values():
            for stored in layer:
                stored[target] = indexed(stored, source)

    def _upload(self, indices: Tensor | Sequence[int]) -> Tensor:
        on_host = indices if isinstance(indices, Tensor) else host_tensor(indices)
        return on_host.to(self.device, non_blocking=True)


def host_tensor(values: Iterable[int]) -> Tensor:
    """int32, and not empty. It is several times quicker than torch.tensor."""
    return torch.frombuffer(array("i", values), dtype=torch.int32)


def _shared_with_a_fork(sequence: Hashable) -> ValueError:
    return ValueError(
        f"keep would move tokens that sequence {sequence!r} shares with a fork; expected truncate "
        "to come before fork. Nothing was changed"
    )


class _Layers(MutableMapping[int, tuple[Tensor, ...]]):
    def __init__(self, owner: Cache) -> None:
        self._owner = owner

    def __getitem__(self, layer: int) -> tuple[Tensor, ...]:
        self._owner.finish_moves()
        pages = self._owner.pages_of(layer)
        return pages.k, pages.v

    def __setitem__(self, layer: int, tensors: Sequence[Tensor]) -> None:
        self._owner.replace(layer, tensors)

    def __delitem__(self, layer: int) -> None:
        del self._owner._layers[layer]

    def __iter__(self) -> Iterator[int]:
        return iter(self._owner._layers)

    def __len__(self) -> int:
        return len(self._owner._layers)


class UnpagedCache(Cache):
    """One page for each row of the batch. A sequence's contents follow it when its row changes."""

    def __init__(self, pages: int, page_size: int, geometry: Geometry) -> None:
        super().__init__(pages, page_size, geometry)
        self._forks: dict[Hashable, int] = {}  # the row that each shares until the next step

    def upgrade(self, sequences: Lengths) -> None:
        super().upgrade(sequences)
        self._forks = {}

    def arrange(self, before: Lengths, after: Lengths) -> None:
        self.finish_moves()
        old_rows = self._rows(before)
        moves = [
            (old_rows[sequence], row, before[sequence])
            for row, sequence in enumerate(after)
            if old_rows.get(sequence, row) != row
        ]
        if moves:
            sources, targets, lengths = zip(*moves, strict=True)
            used = slice(max(lengths))
            self._copy((self._upload(sources), used), (self._upload(targets), used))
        self._forks = {}

    def fork(self, before: Lengths, parent: Hashable, child: Hashable) -> None:
        self._forks[child] = self._rows(before)[parent]

    def truncate(self, sequence: Hashable, length: int) -> None:
        """A sequence keeps its whole row."""

    def _pages_to_change(
        self, before: Lengths, sequence: Hashable, positions: Iterable[int]
    ) -> Sequence[int]:
        row = self._rows(before)[sequence]
        if row in self._forks.values():
            raise _shared_with_a_fork(sequence)
        return [row]

    def _rows(self, sequences: Lengths) -> dict[Hashable, int]:
        return {sequence: row for row, sequence in enumerate(sequences)} | self._forks


class PagedCache(Cache):
    """A pool of pages, handed out as sequences grow. A step writes what changed in the table."""

    page_table: Tensor

    def __init__(
        self, pages: int, page_size: int, geometry: Geometry, table_shape: tuple[int, int]
    ) -> None:
        super().__init__(pages, page_size, geometry)
        self.page_table = torch.zeros(table_shape, dtype=torch.int32, device=self.device)
        self._pool = PagePool(pages, page_size)
        self._rows: dict[Hashable, int] = {}  # that of the table which lists each one's pages

    def upgrade(self, sequences: Lengths) -> None:
        super().upgrade(sequences)
        self._pool = PagePool(self.pages, self.page_size)
        self._pool.free, self._pool.owned = vars(self).pop("_free"), vars(self).pop("_owned")
        self._rows = {sequence: row for row, sequence in enumerate(sequences)}

    def arrange(self, before: Lengths, after: Lengths) -> None:
        changes = self._pool.arrange(before, after)
        self.finish_moves()
        if changes.originals:
            self._copy(self._upload(changes.originals), self._upload(changes.copies))
        rows = list(range(len(after)))
        old_rows = list(map(self._rows.get, after, rows))
        if old_rows != rows:
            used = self.page_table[:, : -(-max(after.values()) // self.page_size)]
            used[: len(rows)] = used[self._upload(old_rows)]
        if changes.entries:
            row, column, page = self._upload(changes.entries).view(-1, 3).unbind(1)
            self.page_table[row, column] = page
        self._rows = dict(zip(after, rows, strict=True))

    def fork(self, before: Lengths, parent: Hashable, child: Hashable) -> None:
        self._pool.share(parent, child)
        self._rows[child] = self._rows[parent]

    def truncate(self, sequence: Hashable, length: int) -> None:
        self._pool.truncate(sequence, length)

    def _pages_to_change(
        self, before: Lengths, sequence: Hashable, positions: Iterable[int]
    ) -> Sequence[int]:
        pages = self._pool.owned[sequence]
        if any(pages[at // self.page_size] in self._pool.other_owners for at in positions):
            raise _shared_with_a_fork(sequence)
        return pages
