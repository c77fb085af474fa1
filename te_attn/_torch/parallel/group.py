"""Every call to torch.distributed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class Group:
    """A process group. None stands for this process alone."""

    def __init__(self, group: Any = None) -> None:
        self.group = group
        self.size = 1 if group is None else dist.get_world_size(group)
        self.rank = 0 if group is None else dist.get_rank(group)

    def pass_on(self, tensors: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
        """Start sending to the next rank. The function returned waits for the previous rank's."""
        sent = [self._staged(tensor) for tensor in tensors]
        received = [torch.empty_like(tensor) for tensor in sent]
        works = [self._shift(*pair) for pair in zip(sent, received, strict=True) if pair[0].numel()]
        device = tensors[0].device

        def arrival() -> list[Tensor]:
            _wait(works)
            return [tensor.to(device) for tensor in received]

        return arrival

    def gather(self, tensors: Sequence[Tensor]) -> Callable[[], list[list[Tensor]]]:
        """Start sending to all ranks. The function returned waits for every rank's."""
        sent = [self._staged(tensor) for tensor in tensors]
        received = [[torch.empty_like(tensor) for _ in range(self.size)] for tensor in sent]
        works = [
            dist.all_gather(buffers, tensor, self.group, async_op=True)
            for buffers, tensor in zip(received, sent, strict=True)
        ]
        device = tensors[0].device

        def arrival() -> list[list[Tensor]]:
            _wait(works)
            return [[part.to(device) for part in parts] for parts in zip(*received, strict=True)]

        return arrival

    def gather_text(self, text: str, device: torch.device) -> list[str]:
        """Every rank's text. torch's all_gather_object would need NumPy."""
        if self.size == 1:
            return [text]
        data = text.encode()
        longest = int(self.maximum(torch.tensor([len(data)], device=device)))
        padded = torch.tensor(list(data.ljust(longest)), dtype=torch.uint8, device=device)
        return [bytes(part.tolist()).decode().rstrip() for (part,) in self.gather([padded])()]

    def trade(self, parts: Tensor) -> Tensor:
        """Send `parts[i]` to rank i, and stack what comes back. Differentiable."""
        return _Trade.apply(parts, self) if self.size > 1 else parts

    def maximum(self, tensor: Tensor) -> Tensor:
        if self.size == 1:
            return tensor
        largest = self._staged(tensor).clone()
        dist.all_reduce(largest, dist.ReduceOp.MAX, self.group)
        return largest.to(tensor.device)

    def _shift(self, sent: Tensor, received: Tensor) -> Any:
        """A send and a receive, as an all-to-all in which the other parts are empty.

        With isend and irecv, torch would hold both buffers until NCCL's stream had passed them, so
        memory would grow as far as the host runs ahead. A collective lets go of them at its wait.
        """
        sizes_in, sizes_out = [0] * self.size, [0] * self.size
        sizes_in[self.rank - 1] = sizes_out[(self.rank + 1) % self.size] = sent.numel()
        return dist.all_to_all_single(
            received.view(-1), sent.view(-1), sizes_in, sizes_out, self.group, async_op=True
        )

    def _staged(self, tensor: Tensor) -> Tensor:
        """Contiguous, and on the host for gloo, which cannot send from a GPU."""
        through_host = tensor.is_cuda and "cuda:gloo" in dist.get_backend_config(self.group)
        return tensor.contiguous().cpu() if through_host else tensor.contiguous()


class _Trade(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parts: Tensor, group: Group) -> Tensor:
        ctx.group = group
        sent = group._staged(parts)
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=group.group)
        return received.to(parts.device)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.group.trade(gradient), None


def _wait(works: list[Any]) -> None:
    """Empties the list, as a work keeps its tensors alive."""
    while works:
        works.pop(0).wait()


def read_groups(cp_group: Any) -> list[Group]:
    """The one group given, or the two."""
    is_list = isinstance(cp_group, (list, tuple))
    groups = cp_group if is_list else [cp_group]
    is_known = (group is None or isinstance(group, dist.ProcessGroup) for group in groups)
    if (is_list and len(groups) != 2) or not all(is_known):
        raise TypeError(
            f"cp_group is {cp_group!r}; expected a process group that has this rank, "
            "or the pair [a2a_group, p2p_group]"
        )
    return [Group(group) for group in groups]
