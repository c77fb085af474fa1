"""Which sequences own which pages. The work is in proportion to the pages that change hands."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping
from itertools import count, filterfalse
from typing import NamedTuple

Lengths = Mapping[Hashable, int]  # tokens of each sequence, in the order of the batch


class Changes(NamedTuple):
    """What a step must do on the device."""

    places: list[int]  # of the table's new entries, counted row by row
    pages: list[int]  # those entries
    originals: list[int]  # shared pages that are about to be written; the first pages replace them


class PagePool:
    def __init__(self, pages: int, page_size: int) -> None:
        self.pages, self.page_size = pages, page_size
        self.free = list(reversed(range(pages)))
        self.owned: dict[Hashable, list[int]] = {}
        self.other_owners: dict[int, int] = {}  # of each shared page, beyond the first

    def share(self, parent: Hashable, child: Hashable) -> None:
        self.owned[child] = list(self.owned[parent])
        for page in self.owned[child]:
            self.other_owners[page] = self.other_owners.get(page, 0) + 1

    def truncate(self, sequence: Hashable, length: int) -> None:
        pages, kept = self.owned[sequence], -(-length // self.page_size)
        self._release(pages[kept:])
        del pages[kept:]

    def arrange(self, before: Lengths, after: Lengths, columns: int) -> Changes:
        """Give each sequence pages of its own for its new tokens, or raise with nothing changed."""
        owned, size = self.owned, self.page_size
        released = [page for name in filterfalse(after.__contains__, owned) for page in owned[name]]
        writers, freed = self._writers_of_shared_pages(before, after, released)
        by_row = [owned.get(sequence) or [] for sequence in after]
        lacking = [
            row * columns + column
            for row, pages, length in zip(count(), by_row, after.values())
            if length > len(pages) * size
            for column in range(len(pages), -(-length // size))
        ]
        shortfall = len(lacking) + len(writers) - len(self.free) - freed
        if shortfall > 0:
            raise RuntimeError(
                f"the cache is full: this step needs {self.pages + shortfall} pages of {size} "
                f"tokens, and total_num_pages is {self.pages}. Nothing was changed; finish a "
                "sequence or take fewer tokens"
            )

        self._release(released)
        self.owned = dict(zip(after, by_row, strict=True))
        originals = [by_row[row].pop() for row in writers]
        self._release(originals)  # each has another owner still
        places = [row * columns + len(by_row[row]) for row in writers] + lacking
        first = len(self.free) - len(places)
        taken = self.free[first:][::-1]
        del self.free[first:]
        for place, page in zip(places, taken, strict=True):
            by_row[place // columns].append(page)
        return Changes(places, taken, originals)

    def _writers_of_shared_pages(
        self, before: Lengths, after: Lengths, released: list[int]
    ) -> tuple[list[int], int]:
        """The rows that must copy their last page, and how many pages come free."""
        shared = self.other_owners
        if not shared:
            return [], len(released)
        leaving = Counter(released)
        freed = sum(owners > shared.get(page, 0) for page, owners in leaving.items())
        writers = []
        for row, (sequence, length) in enumerate(after.items()):
            cached = before.get(sequence, 0)
            if cached % self.page_size and length > cached:
                page = self.owned[sequence][-1]
                if shared.get(page, 0) > leaving.get(page, 0):  # the last owner writes in place
                    leaving[page] += 1
                    writers.append(row)
        return writers, freed

    def _release(self, pages: list[int]) -> None:
        if not self.other_owners:
            self.free += pages
            return
        for page in pages:
            others = self.other_owners.pop(page, 0)
            if others > 1:
                self.other_owners[page] = others - 1
            elif not others:
                self.free.append(page)
