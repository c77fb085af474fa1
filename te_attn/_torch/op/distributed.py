"""DTensors that are sharded by batch or by head: each rank attends over its own shard.

The queries' placements decide those of every other operand. A plain tensor counts as replicated.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from te_attn._core.operands import CAPTURED, TABLE, Operands
from te_attn._core.options import Options
from te_attn._torch.op.steps import draw_seed


class Axes(NamedTuple):
    """Where a tensor has the batch and the heads. None if it has no such axis."""

    batch: int | None = None
    heads: int | None = None


_BATCH_AXIS = {"bshd": 0, "sbhd": 1, "thd": None}
_AXES = {
    "bias": Axes(-4, -3),
    "mask": Axes(-4, -3),
    "sink": Axes(heads=-1),
    "slopes": Axes(-2, -1),
    **dict.fromkeys(("q_descale", "k_descale", "v_descale"), Axes(-2, -1)),
    **dict.fromkeys(CAPTURED, Axes()),  # a score function indexes them by the whole's positions
    "q_padding": Axes(batch=0),
    "kv_padding": Axes(batch=0),
    # These are sliced here, as neighbouring ranks share an entry.
    **dict.fromkeys(("q_cu_seqlens", "kv_cu_seqlens", "q_starts", "kv_starts"), Axes()),
}


def attend_distributed(
    attend: Callable[[Operands, Options, Any], Any], whole: Operands, options: Options, record: Any
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """`attend` takes plain operands. The results are DTensors, sharded as the queries are."""
    if not isinstance(whole.q, DTensor):
        raise TypeError("query_layer is a plain tensor beside a DTensor; expected a DTensor")
    axes = _AXES | {name: _matrix_axes(name, options) for name in "qkv"}
    split = _Split(whole.q, axes["q"])
    batch, heads = [1 if axis is None else whole.q.shape[axis] for axis in axes["q"]]
    local: dict[str, Any] = {}
    for name, tensor in zip(TABLE, whole._replace(packed_mask=None), strict=True):
        if tensor is not None and name not in axes:
            raise ValueError(f"{name} is given with DTensors; expected plain tensors")
        local[name] = None if tensor is None else split.local(name, tensor, axes[name])

    first_entry, entries = split.share("batch", batch)
    if entries != batch:
        for name in ("q_cu_seqlens", "kv_cu_seqlens"):
            if (bounds := local[name]) is not None:
                local[name] = bounds[first_entry : first_entry + entries + 1] - bounds[first_entry]
    if options.dropout:
        local["seed"] = split.from_first_rank(draw_seed(local["q"]))
    options = options._replace(
        batch_offset=options.batch_offset + first_entry,
        head_offset=options.head_offset + split.share("heads", heads)[0],
        total_heads=options.total_heads or heads,
    )
    out, lse, max_logit = attend(Operands(**local), options, record)
    return (
        split.joined(out, Axes(axes["q"].batch, out.dim() - 1)),
        split.joined(lse, Axes(0, 1)) if options.return_lse else None,
        None if max_logit is None else split.joined(max_logit, Axes(heads=0), Partial("max")),
    )


def _matrix_axes(name: str, options: Options) -> Axes:
    is_packed = options.packing.startswith(name)
    return Axes(
        _BATCH_AXIS[options.q_format], -3 if is_packed and options.packed_axis == -2 else -2
    )


class _Split:
    """What each dimension of the mesh divides: "batch", "heads" or nothing."""

    def __init__(self, q: DTensor, axes: Axes) -> None:
        self.mesh = q.device_mesh
        self.divides = [_divided_by(placement, q.dim(), axes) for placement in q.placements]

    def _dividing(self, what: str) -> list[int]:
        return [dim for dim, each in enumerate(self.divides) if each == what]

    def share(self, what: str, size: int) -> tuple[int, int]:
        """Where this rank's share starts, and its size."""
        start = 0
        for dim in self._dividing(what):
            size //= self.mesh.size(dim)
            start += size * self.mesh.get_local_rank(dim)
        return start, size

    def local(self, name: str, tensor: Tensor, axes: Axes) -> Tensor:
        """This rank's part. Where ranks broadcast a tensor, each gets a term of its gradient."""
        if not isinstance(tensor, DTensor):
            tensor = DTensor.from_local(tensor, self.mesh, [Replicate()] * self.mesh.ndim)
        if tensor.device_mesh != self.mesh:
            raise ValueError(f"{name} is on {tensor.device_mesh}; expected q's mesh, {self.mesh}")
        own: dict[str, int] = {}
        for what, axis in zip(Axes._fields, axes, strict=True):
            if axis is None or -axis > tensor.dim() or (tensor.shape[axis] == 1 and name != "q"):
                continue
            ranks = math.prod([self.mesh.size(dim) for dim in self._dividing(what)])
            if tensor.shape[axis] % ranks:
                raise ValueError(
                    f"{name} has {tensor.shape[axis]} along its {what}; "
                    f"expected a multiple of the {ranks} ranks that divide that axis"
                )
            own[what] = axis % tensor.dim()
        placed = tensor.redistribute(self.mesh, self._placements(Axes(**own), Replicate()))
        return placed.to_local(grad_placements=self._placements(Axes(**own), Partial()))

    def joined(self, local: Tensor, axes: Axes, otherwise: Placement | None = None) -> Tensor:
        return DTensor.from_local(local, self.mesh, self._placements(axes, otherwise))

    def from_first_rank(self, tensor: Tensor) -> Tensor:
        """Replicas must drop the same scores, whatever the state of each one's generator."""
        is_first = not any(self.mesh.get_local_rank(dim) for dim in range(self.mesh.ndim))
        terms = DTensor.from_local(tensor * is_first, self.mesh, [Partial()] * self.mesh.ndim)
        return terms.full_tensor()

    def _placements(self, axes: Axes, otherwise: Any) -> Sequence[Placement]:
        """`otherwise` is for a dimension that divides an axis which the tensor lacks."""
        placements: list[Placement] = []
        for what in self.divides:
            axis = None if what is None else getattr(axes, what)
            lacking = Replicate() if what is None else otherwise
            placements.append(lacking if axis is None else Shard(axis))
        return placements


def _divided_by(placement: Placement, rank: int, axes: Axes) -> str | None:
    if placement.is_replicate():
        return None
    for what, axis in zip(Axes._fields, axes, strict=True):
        if axis is not None and type(placement) is Shard and placement.dim % rank == axis % rank:
            return what
    raise ValueError(
        f"query_layer is a DTensor placed as {placement}; expected one that is replicated, or "
        "sharded by batch or by head. To divide sequences, give the module a cp_group"
    )
