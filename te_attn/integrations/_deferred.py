"""A tensor that is computed only if something reads its values."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from te_attn._torch.internals import tree_map_only, without_subclass_overrides

_VALUE_PROPERTIES = ("T", "mT", "H", "mH", "data", "real", "imag")
_DESCRIBING_METHODS = (
    *("dim", "size", "numel", "stride", "storage_offset", "element_size", "get_device"),
    *("is_floating_point", "is_complex", "is_contiguous", "is_inference", "is_conj", "is_neg"),
    *("untyped_storage", "_is_view", "__len__", "__dir__"),
)
# What model code, checkpointing and the compiler ask of a tensor without reading it.
_DESCRIBING = {
    torch.is_floating_point,
    *(getattr(Tensor, name) for name in _DESCRIBING_METHODS),
    *(
        accessor
        for name, member in inspect.getmembers(Tensor, inspect.isgetsetdescriptor)
        if name not in _VALUE_PROPERTIES
        for accessor in (member.__get__, member.__set__)
    ),
}
_KEEPING_VALUES = {Tensor.to, Tensor.detach, Tensor.contiguous}


class Deferred(Tensor):
    """Carries a short `description` of its values, for the readers that understand one.

    Any other reader gets the real tensor. It may write to it, so the description is then dropped.
    """

    description: Any
    sizes: tuple[int, ...]  # as `shape`, which is slow to read from a subclass
    _build: Callable[[], Tensor]
    _built: Tensor | None

    @classmethod
    def of(
        cls,
        description: Any,
        build: Callable[[], Tensor],
        shape: Sequence[int],
        dtype: torch.dtype | None,
        device: torch.device | None,
    ) -> Deferred:
        # NaN, so that code which reaches around this class cannot pass for right.
        placeholder = torch.full((), math.nan, dtype=dtype, device=device).expand(*shape)
        deferred = placeholder.as_subclass(cls)
        deferred.description, deferred._build, deferred._built = description, build, None
        deferred.sizes = tuple(shape)
        return deferred

    def materialise(self) -> Tensor:
        if self._built is None:
            self._built = self._build().to(self.device)
            self.description = None
        return self._built

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _DESCRIBING:
            with without_subclass_overrides():
                return func(*args, **kwargs)
        if func in _KEEPING_VALUES and isinstance(args[0], cls) and args[0]._built is None:
            source = args[0]
            probe = torch.empty((), dtype=source.dtype, device=source.device)
            result = func(probe, *args[1:], **kwargs)
            if result.dtype == source.dtype:
                shape, device = source.shape, result.device
                return cls.of(source.description, source._build, shape, source.dtype, device)
        args, kwargs = tree_map_only(cls, cls.materialise, (args, kwargs))
        return func(*args, **kwargs)
