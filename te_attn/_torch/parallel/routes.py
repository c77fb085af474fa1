"""The two ways in which keys reach the other ranks, and their gradients come home."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from torch import Tensor

from te_attn._torch.op.layout import statistics_dtype
from te_attn._torch.parallel.blocks import half
from te_attn._torch.parallel.group import Group

Shards = Iterator[tuple[int, Sequence[Tensor]]]  # with the rank that owns each
Shares = list[tuple[int, Tensor, Tensor]]  # a half of a shard, and one block's dk and dv for it


class Ring:
    """Each transfer runs while the shard before it is computed on."""

    def __init__(self, group: Group) -> None:
        self.group = group

    def shards(self, shard: Sequence[Tensor]) -> Shards:
        rank, size = self.group.rank, self.group.size
        for step in range(size - 1):
            arrival = self.group.pass_on(shard)
            yield (rank - step) % size, shard
            shard = arrival()
        yield (rank + 1) % size, shard

    def sums(self, steps: Iterable[tuple[int, Shares]], *like: Tensor) -> Sequence[Tensor]:
        """The sums follow their shard one step behind, and so end at its owner."""
        arrival = None
        for _, shares in steps:
            sums = arrival() if arrival else [wide_zeros(each) for each in like]
            _add(sums, shares)
            arrival = self.group.pass_on(sums)
        assert arrival is not None
        return arrival()


class AllGather:
    """One transfer, which runs while the rank's own shard is computed on."""

    def __init__(self, group: Group) -> None:
        self.group = group

    def shards(self, shard: Sequence[Tensor]) -> Shards:
        arrival = self.group.gather(shard)
        yield self.group.rank, shard
        yield from (pair for pair in enumerate(arrival()) if pair[0] != self.group.rank)

    def sums(self, steps: Iterable[tuple[int, Shares]], *like: Tensor) -> Sequence[Tensor]:
        sums = [wide_zeros(each, self.group.size) for each in like]
        for source, shares in steps:
            _add([whole[source] for whole in sums], shares)
        return [self.group.trade(whole).sum(0) for whole in sums]


def wide_zeros(like: Tensor, *leading: int) -> Tensor:
    return like.new_zeros((*leading, *like.shape), dtype=statistics_dtype(like.dtype))


def _add(sums: Sequence[Tensor], shares: Shares) -> None:
    for index, dk, dv in shares:
        half(sums[0], index).add_(dk)
        half(sums[1], index).add_(dv)
