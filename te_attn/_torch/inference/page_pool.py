"""Which sequences own which pages. The work is in proportion to the pages that change hands."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping
from typing import NamedTuple

Lengths = Mapping[Hashable, int]  # tokens of each sequence, in the order of the batch


class Changes(NamedTuple):
    """What a step must do on the device."""

    entries: list[int]  # the row, the column and the page of each new entry of the table
    originals: list[int]  # shared pages that are about to be written
    copies: list[int]  # the page that takes each one's place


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

    def arrange(self, before: Lengths, after: Lengths) -> Changes:
        """Give each sequence pages of its own for its new tokens, or raise with nothing changed."""
        owned, size = self.owned, self.page_size
        finished = [sequence for sequence in owned if sequence not in after]
        released = [page for sequence in finished for page in owned[sequence]]
        writers, freed = self._writers_of_shared_pages(before, after, released)
        lacking = [-(-length // size) - len(owned.get(name, ())) for name, length in after.items()]
        shortfall = (
            sum(count for count in lacking if count > 0) + len(writers) - len(self.free) - freed
        )
        if shortfall > 0:
            raise RuntimeError(
                f"the cache is full: this step needs {self.pages + shortfall} pages of {size} "
                f"tokens, and total_num_pages is {self.pages}. Nothing was changed; finish a "
                "sequence or take fewer tokens"
            )

        self._release(released)
        self.owned = owned = {sequence: owned.get(sequence) or [] for sequence in after}
        changes, take = Changes([], [], []), self.free.pop
        for row, sequence in writers:
            pages = owned[sequence]
            changes.originals.append(pages[-1])
            self._release([pages.pop()])
            pages.append(take())
            changes.copies.append(pages[-1])
            changes.entries.extend((row, len(pages) - 1, pages[-1]))
        for row, (pages, count) in enumerate(zip(owned.values(), lacking, strict=True)):
            while count > 0:
                changes.entries.extend((row, len(pages), page := take()))
                pages.append(page)
                count -= 1
        return changes

    def _writers_of_shared_pages(
        self, before: Lengths, after: Lengths, released: list[int]
    ) -> tuple[list[tuple[int, Hashable]], int]:
        """The rows and sequences that must copy their last page, and how many pages come free."""
        shared = self.other_owners
        if not shared:
            return [], len(released)
        leaving = Counter(released)
        freed = sum(count > shared.get(page, 0) for page, count in leaving.items())
        writers = []
        for row, (sequence, length) in enumerate(after.items()):
            cached = before.get(sequence, 0)
            if cached % self.page_size and length > cached:
                page = self.owned[sequence][-1]
                if shared.get(page, 0) > leaving.get(page, 0):  # the last owner writes in place
                    leaving[page] += 1
                    writers.append((row, sequence))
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
