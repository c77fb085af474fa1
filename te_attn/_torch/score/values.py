"""What a score function is given in place of tensors: values that record what is done to them.

It is all plain Python, so torch.compile traces it, and guards on whatever the function reads.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from te_attn._core.score.program import MAX_CAPTURED, MAX_CAPTURED_RANK, POSITIONS
from te_attn._torch.arguments.scalars import is_symbolic
from te_attn._torch.score import replay
from te_attn._torch.score.functions import FUNCTIONS, cast


class Tape:
    """The entries are those that `replay` reads."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.entries: list[tuple[Any, ...]] = []
        self.tensors: list[Tensor] = []
        self.score, self.gradient = self._append("score"), self._append("gradient")
        self.positions = [self._append(name) for name in POSITIONS]

    def __call__(self, operation: str, *operands: Any) -> Value:
        """Records one of `OPERATIONS` on values, numbers or tensors of one element."""
        return self._append(operation, *[self.number_of(operand) for operand in operands])

    def number_of(self, operand: Any) -> int:
        value = self.value_of(operand)
        return value.number if not isinstance(value, Slice) else value.only_element().number

    def value_of(self, operand: Any) -> Value:
        if isinstance(operand, Value):
            return operand
        if isinstance(operand, Tensor):
            is_passed_by_value = operand.is_cpu and self.device.type == "cuda"
            if is_passed_by_value and operand.numel() == 1 and _may_read(operand):
                return cast(self, operand.item(), operand.dtype)
            return Slice(self, operand, [None] * operand.dim())
        if not isinstance(operand, (int, float, torch.SymInt, torch.SymFloat)):
            if getattr(operand, "shape", None) == ():  # NumPy's scalars
                return self.value_of(operand.item())
            raise TypeError(
                f"the score function uses a {type(operand).__name__} as a value; "
                "expected a number, or an element of a tensor"
            )
        if is_symbolic(operand):
            dtype = torch.int64 if isinstance(operand, (int, torch.SymInt)) else torch.float32
            symbol: Any = operand
            return self.load(torch.full((), symbol, dtype=dtype, device=self.device), [])
        return self._append("constant", operand, type(operand).__name__)

    def load(self, tensor: Tensor, indices: Sequence[Any]) -> Value:
        if tensor.dim() > MAX_CAPTURED_RANK or tensor.numel() == 0:
            raise ValueError(
                f"the score function reads a tensor of shape {list(tensor.shape)}; "
                f"expected one that is not empty, and has at most {MAX_CAPTURED_RANK} axes"
            )
        slots = [slot for slot, known in enumerate(self.tensors) if known is tensor]
        if not slots:
            slots.append(len(self.tensors))
            self.tensors.append(tensor)
        if len(self.tensors) > MAX_CAPTURED:
            raise ValueError(
                f"the score function reads over {MAX_CAPTURED} tensors; expected at most that. "
                "Stack some of them, or write constants as Python numbers"
            )
        return self._append("load", slots[0], *[self.number_of(index) for index in indices])

    def call(self, name: str, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        """Records the function of torch's, or the method of its tensors, that has this name."""
        if keywords.get("inplace"):
            raise TypeError(replay.not_elementwise(f"{name} in place"))
        keywords = {key: value for key, value in keywords.items() if key != "inplace"}
        if name in FUNCTIONS:
            return FUNCTIONS[name](self, *arguments, **keywords)
        given = [*enumerate(arguments), *keywords.items()]
        operands = [(key, self.number_of(x)) for key, x in given if isinstance(x, (Value, Tensor))]
        settings = [(key, x) for key, x in given if not isinstance(x, (Value, Tensor))]
        return self._append("aten", name, tuple(operands), tuple(settings))

    def index(self, source: Any, index: Any) -> Value:
        value = Slice(self, source, [None] * source.dim()) if isinstance(source, Tensor) else source
        return value[index]

    def described(self) -> tuple[replay.Entries, replay.Tensors]:
        """The first two arguments of `replay`'s functions."""
        return tuple(self.entries), tuple([(x.dtype, x.dim()) for x in self.tensors])

    def _append(self, *entry: Any) -> Value:
        self.entries.append(entry)
        return Value(self, len(self.entries) - 1)


def _may_read(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and not tensor.requires_grad and not torch.compiler.is_compiling()


class Value:
    """One number for each score, which acts as a tensor with no axes."""

    shape: tuple[int, ...] = ()
    __array_ufunc__ = None  # so that NumPy's scalars leave an operator to this class

    def __init__(self, tape: Tape, number: int) -> None:
        self.tape, self.number = tape, number

    @property
    def device(self) -> torch.device:
        return self.tape.device

    @property
    def dtype(self) -> torch.dtype:
        number = self.tape.number_of(self)
        return getattr(torch, replay.type_of(*self.tape.described(), number))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, tapes = func.__name__, _tapes_in(func, args, kwargs)
        if not tapes:  # the values are in a list
            raise TypeError(replay.not_elementwise(name))
        return tapes[0].call("torch.where" if func is torch.where else name, args, kwargs or {})

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"a value in a score function has no attribute {name!r}")
        if name in ("item", "tolist", "numpy"):
            _refuse_to_read()
        return lambda *arguments, **keywords: self.tape.call(name, (self, *arguments), keywords)

    def __getitem__(self, index: Any) -> Value:
        raise IndexError("the score function indexes one number; expected a tensor with more axes")

    def __iter__(self) -> Iterator[Value]:
        if not self.shape:
            raise TypeError("the score function iterates over one number; expected more axes")
        return iter([self[index] for index in range(self.shape[0])])

    def __bool__(self) -> NoReturn:
        _refuse_to_read()

    __int__ = __float__ = __index__ = __bool__


def _tapes_in(func: Any, args: Any, kwargs: Any) -> list[Tape]:
    given = [*args, *(kwargs or {}).values()]
    if func is Tensor.__getitem__ and isinstance(args[1], (tuple, list)):
        given += args[1]
    return [each.tape for each in given if isinstance(each, Value)]


def _refuse_to_read() -> NoReturn:
    raise TypeError(
        "the score function branches on a value, or takes it for a Python number, but it runs once "
        "for all scores. Use torch.where for `if`; &, | and ~ for `and`, `or` and `not`; and "
        "torch's functions for those of `math`, `min` and `max`"
    )


class Slice(Value):
    """A captured tensor with the indices that it has been given. None is an axis still open."""

    def __init__(self, tape: Tape, tensor: Tensor, indices: list[Any]) -> None:
        self.tape, self.tensor, self.indices = tape, tensor, indices
        self.open_axes = [axis for axis, index in enumerate(indices) if index is None]
        self.shape = tuple([tensor.shape[axis] for axis in self.open_axes])

    def __getitem__(self, index: Any) -> Value:
        given, indices = index if isinstance(index, (tuple, list)) else (index,), list(self.indices)
        if len(given) > len(self.open_axes):
            raise IndexError(
                f"the score function has {len(given)} indices for a tensor of shape {self.shape}"
            )
        for axis, each in zip(self.open_axes[: len(given)], given, strict=True):
            if isinstance(each, slice) and each.start is each.stop is each.step is None:
                continue
            indices[axis] = self.tape.value_of(each)
        rest = Slice(self.tape, self.tensor, indices)
        return rest if rest.open_axes else self.tape.load(self.tensor, indices)

    def only_element(self) -> Value:
        if any(size != 1 for size in self.shape):
            raise ValueError(
                f"the score function computes with, or returns, a tensor of shape {[*self.shape]}; "
                "expected one number for each score. Index every axis of the tensor"
            )
        return self.tape.load(self.tensor, [0 if each is None else each for each in self.indices])


class TupleIndexing(TorchFunctionMode):
    """torch.compile does not look inside a tuple of indices for `Value.__torch_function__`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _tapes_in(func, args, kwargs):
            return Value.__torch_function__(func, types, args, kwargs)
        # torch writes a few operators in Python, and cannot trace their search for overrides.
        if func.__name__ in FUNCTIONS and hasattr(func, "__wrapped__"):
            func = func.__wrapped__
        return func(*args, **(kwargs or {}))


def _operator(name: str) -> Callable[..., Any]:
    return lambda self, *others: self.tape.call(name, (self, *others), {})


for _name in FUNCTIONS:
    if _name.startswith("__") and _name != "__getitem__":
        setattr(Value, _name, _operator(_name))
