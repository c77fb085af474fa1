"""Stands in for the cuDNN graph that Transformer Engine's `score_mod` callbacks build on."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from te_attn._torch.score.values import Tape, Value

_DTYPES = {
    "BOOLEAN": torch.bool,
    "INT32": torch.int32,
    "INT64": torch.int64,
    "HALF": torch.float16,
    "BFLOAT16": torch.bfloat16,
    "FLOAT": torch.float32,
    "DOUBLE": torch.float64,
}
_SAME_NAME = ("abs", "ceil", "cos", "erf", "exp", "floor", "log", "neg", "reciprocal", "rsqrt")


def _method(name: str) -> Callable[..., Any]:
    return lambda input: getattr(input, name)()


# cuDNN's pointwise operations, with its keywords. The first kind casts its operands to the type
# that it computes in.
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{name: _method(name) for name in (*_SAME_NAME, "sigmoid", "sin", "sqrt", "tan", "tanh")},
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "div": lambda a, b: a.div(b, rounding_mode=None if a.dtype.is_floating_point else "trunc"),
    "add_square": lambda a, b: a + b * b,
    "bias": lambda input, bias: input + bias,
    "scale": lambda input, scale: input * scale,
    "mod": lambda input0, input1: input0.fmod(input1),
    "pow": lambda input0, input1: input0**input1,
    "min": lambda input0, input1: input0.minimum(input1),
    "max": lambda input0, input1: input0.maximum(input1),
    "relu": lambda input, negative_slope=None, lower_clip=None, upper_clip=None: _relu(
        input, negative_slope or 0.0, lower_clip or 0.0
    ).clamp(max=upper_clip),
    "leaky_relu": lambda input, negative_slope: _relu(input, negative_slope, 0.0),
    "softplus": lambda input: functional.softplus(input),
    "swish": lambda input, swish_beta=1.0: input * (swish_beta * input).sigmoid(),
    "elu": lambda input: functional.elu(input),
    "gelu": lambda input: functional.gelu(input),
    "gelu_approx_tanh": lambda input: functional.gelu(input, approximate="tanh"),
    "tanh_backward": lambda loss, input: loss * (1 - input.tanh().square()),
    "sigmoid_backward": lambda loss, input: loss * input.sigmoid() * (-input).sigmoid(),
    "softplus_backward": lambda loss, input: loss * input.sigmoid(),
    "relu_backward": lambda loss, input: loss.where(input > 0, 0.0),
}
_EXACT: dict[str, Callable[..., Any]] = {
    "identity": lambda input: input,
    "cmp_eq": lambda input, comparison: input == comparison,
    "cmp_neq": lambda input, comparison: input != comparison,
    "cmp_lt": lambda input, comparison: input < comparison,
    "cmp_le": lambda input, comparison: input <= comparison,
    "cmp_gt": lambda input, comparison: input > comparison,
    "cmp_ge": lambda input, comparison: input >= comparison,
    "logical_and": lambda a, b: a.logical_and(b),
    "logical_or": lambda a, b: a.logical_or(b),
    "logical_not": lambda input: input.logical_not(),
    "binary_select": lambda input0, input1, mask: input0.where(mask, input1),
    "gen_index": lambda input, axis: input.tape.positions[axis],
}


def _relu(input: Any, slope: float, lowest: float) -> Any:
    return input.where(input > lowest, lowest + slope * (input - lowest) if slope else lowest)


def run_callback(name: str, callback: Any, argument: Value, tensors: Any) -> Value:
    """What `callback(graph, argument, tensors)` computes."""
    if not callable(callback):
        raise TypeError(f"{name} is {callback!r}; expected a function, or None")
    tensors = tensors or {}
    if not isinstance(tensors, Mapping) or not all(isinstance(x, Tensor) for x in tensors.values()):
        raise TypeError(f"{name}_tensors is {tensors!r}; expected a dict of tensors")
    tape = argument.tape
    operands = {key: _GraphTensor(tape, tensor) for key, tensor in tensors.items()}
    result = callback(_Graph(tape), _GraphTensor(tape, argument), operands)
    if not isinstance(result, _GraphTensor):
        raise TypeError(
            f"{name} returns {result!r}; expected a result of the graph that it is given"
        )
    return result.value()


class _GraphTensor:
    """A caller's tensor is captured only when an operation reads it."""

    def __init__(self, tape: Tape, source: Any) -> None:
        self._tape, self._source = tape, source

    def value(self) -> Any:
        source, tape = self._source, self._tape
        if isinstance(source, Tensor):
            source = source.detach() if source.requires_grad else source
            if source.numel() == 1:
                self._source = Value(tape, tape.number_of(source))
            else:
                positions = [*[0] * source.dim(), *tape.positions][-source.dim() :]
                pairs = zip(positions, source.shape, strict=True)
                self._source = tape.load(source, [at if size != 1 else 0 for at, size in pairs])
        return self._source

    def set_data_type(self, data_type: Any) -> _GraphTensor:
        if (dtype := _as_dtype(data_type)) is not None:
            self._source = self.value().to(dtype)
        return self

    def set_name(self, _: Any) -> _GraphTensor:
        return self

    set_output = set_dim = set_stride = set_name


class _Graph:
    def __init__(self, tape: Tape) -> None:
        self._tape = tape

    def __getattr__(self, operation: str) -> Callable[..., _GraphTensor]:
        if operation not in _ARITHMETIC and operation not in _EXACT:
            raise AttributeError(
                f"score_mod calls graph.{operation}, which te_attn lacks; it has "
                + ", ".join(sorted(_ARITHMETIC | _EXACT))
            )

        def run(
            *arguments: Any, compute_data_type: Any = None, name: str = "", **keywords: Any
        ) -> Any:
            dtype = _as_dtype(compute_data_type)
            dtype = dtype if dtype in (torch.int32, torch.int64) else torch.float32

            def read(each: Any) -> Any:
                if not isinstance(each, _GraphTensor):
                    return each
                return each.value().to(dtype) if operation in _ARITHMETIC else each.value()

            function = _ARITHMETIC.get(operation) or _EXACT[operation]
            named = {key: read(each) for key, each in keywords.items()}
            return _GraphTensor(self._tape, function(*[read(each) for each in arguments], **named))

        return run


def _as_dtype(data_type: Any) -> torch.dtype | None:
    """Of a `cudnn.data_type`, which need not be installed."""
    if data_type is None or isinstance(data_type, torch.dtype):
        return data_type
    name = getattr(data_type, "name", data_type)
    if name != "NOT_SET" and name not in _DTYPES:
        raise TypeError(
            f"score_mod uses the type {data_type}; expected one of {', '.join(_DTYPES)}"
        )
    return _DTYPES.get(name)
