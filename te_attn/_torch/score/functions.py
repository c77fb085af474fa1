"""torch's functions, methods and operators, in terms of the operations that flash compiles.

Each takes a `Tape` and then torch's arguments, under torch's names.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from te_attn._core.score.operations import OPERATIONS

Function = Callable[..., Any]

_CASTS = {
    torch.bool: "to_bool",
    torch.int32: "to_int32",
    torch.int64: "to_int64",
    torch.float16: "to_float16",
    torch.bfloat16: "to_bfloat16",
    torch.float32: "to_float32",
    torch.float64: "to_float32",
}
_DIVISIONS = {None: "div", "floor": "floor_divide", "trunc": "trunc_divide"}


def cast(op: Any, value: Any, dtype: torch.dtype) -> Any:
    if dtype not in _CASTS:
        raise TypeError(f"the score function casts to {dtype}; expected 16 bits of float or more")
    return op(_CASTS[dtype], value)


def _to(op: Any, input: Any, *targets: Any, dtype: Any = None, **_: Any) -> Any:
    for target in targets:  # a dtype, a device, or a tensor
        dtype = target if isinstance(target, torch.dtype) else getattr(target, "dtype", dtype)
    return input if dtype is None else cast(op, input, dtype)


def _full_like(op: Any, input: Any, fill_value: Any, *, dtype: Any = None, **_: Any) -> Any:
    return cast(op, fill_value, input.dtype if dtype is None else dtype)


def _new_full(op: Any, input: Any, size: Any, fill_value: Any, **keywords: Any) -> Any:
    if any(each != 1 for each in (size if isinstance(size, (tuple, list)) else (size,))):
        raise ValueError(f"the score function makes a tensor of shape {size}; expected one number")
    return _full_like(op, input, fill_value, **keywords)


def _with_alpha(name: str) -> Function:
    return lambda op, input, other, *, alpha=None: op(
        name, input, other if alpha is None else op("mul", other, alpha)
    )


def _pow(op: Any, input: Any, exponent: Any) -> Any:
    if isinstance(exponent, (int, float)) and exponent == 2:  # a product is much the faster
        input = op("to_float32", input) if isinstance(exponent, float) else input
        return op("mul", input, input)
    return op("pow", input, exponent)


def _clamp(op: Any, input: Any, min: Any = None, max: Any = None) -> Any:
    input = input if min is None else op("clamp_min", input, min)
    return input if max is None else op("clamp_max", input, max)


def _softplus(op: Any, input: Any, beta: Any = 1.0, threshold: Any = 20.0) -> Any:
    scaled = op("mul", input, beta)
    smooth = op("div", op("log1p", op("exp", op("clamp_max", scaled, threshold))), beta)
    return op("where", op("gt", scaled, threshold), input, smooth)


def _embedding(op: Any, input: Any, weight: Any, **settings: Any) -> Any:
    for name in ("padding_idx", "max_norm", "scale_grad_by_freq"):
        if settings.get(name) is not None and settings[name] is not False:
            raise ValueError(f"the score function uses an embedding with {name}; expected none")
    return op.index(weight, input)


def _extreme(name: str) -> Function:
    def extreme(op: Any, input: Any, other: Any = None, **keywords: Any) -> Any:
        if other is None or isinstance(other, int) or keywords:
            raise TypeError(f"the score function reduces with {name[:3]}; expected two tensors")
        return op(name, input, other)

    return extreme


def _plain(name: str) -> Function:
    if OPERATIONS[name].arity == 1:
        return lambda op, input: op(name, input)
    return lambda op, input, other: op(name, input, other)


def _reflected(function: Function) -> Function:
    return lambda op, input, other: function(op, other, input)


def _casting(dtype: torch.dtype) -> Function:
    return lambda op, input: cast(op, input, dtype)


FUNCTIONS: dict[str, Function] = {name: _plain(name) for name in OPERATIONS} | {
    "add": _with_alpha("add"),
    "sub": _with_alpha("sub"),
    "div": lambda op, input, other, *, rounding_mode=None: op(
        _DIVISIONS[rounding_mode], input, other
    ),
    "pow": _pow,
    "square": lambda op, input: op("mul", input, input),
    "clamp": _clamp,
    "clamp_min": lambda op, input, min: op("clamp_min", input, min),
    "clamp_max": lambda op, input, max: op("clamp_max", input, max),
    "min": _extreme("minimum"),
    "max": _extreme("maximum"),
    "torch.where": lambda op, condition, input, other: op("where", condition, input, other),
    "where": lambda op, input, condition, other: op("where", condition, input, other),
    "masked_fill": lambda op, input, mask, value: op(
        "where", mask, _full_like(op, input, value), input
    ),
    "silu": lambda op, input: op("mul", input, op("sigmoid", input)),
    "softplus": _softplus,
    "log_sigmoid": lambda op, input: op("neg", _softplus(op, op("neg", input))),
    "leaky_relu": lambda op, input, negative_slope=0.01: op(
        "where", op("gt", input, 0), input, op("mul", input, negative_slope)
    ),
    "clone": lambda op, input, **_: input,
    "to": _to,
    "full_like": _full_like,
    "zeros_like": lambda op, input, **keywords: _full_like(op, input, 0, **keywords),
    "ones_like": lambda op, input, **keywords: _full_like(op, input, 1, **keywords),
    "new_full": _new_full,
    "new_zeros": lambda op, input, size, **keywords: _new_full(op, input, size, 0, **keywords),
    "new_ones": lambda op, input, size, **keywords: _new_full(op, input, size, 1, **keywords),
    "embedding": _embedding,
    "__getitem__": lambda op, input, index: op.index(input, index),
    **{
        name: _casting(getattr(torch, name))
        for name in ("bool", "int", "long", "half", "bfloat16", "float", "double")
    },
}

_OTHER_NAMES = {
    "sub": ("subtract",),
    "mul": ("multiply",),
    "div": ("divide", "true_divide"),
    "neg": ("negative", "__neg__"),
    "abs": ("absolute", "__abs__"),
    "atan": ("arctan",),
    "sigmoid": ("special_expit",),
    "erf": ("special_erf",),
    "clamp": ("clip",),
    "clone": ("contiguous", "squeeze", "__pos__"),
    "to": ("type", "type_as"),
    "full_like": ("new_tensor",),
    "bitwise_not": ("__invert__",),
    "eq": ("__eq__",),
    "ne": ("__ne__", "not_equal"),
    "lt": ("__lt__", "less"),
    "le": ("__le__", "less_equal"),
    "gt": ("__gt__", "greater"),
    "ge": ("__ge__", "greater_equal"),
}
_OPERATORS = {
    "add": "add",
    "sub": "sub",
    "mul": "mul",
    "truediv": "div",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "pow": "pow",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "lshift": "bitwise_left_shift",
    "rshift": "bitwise_right_shift",
}
FUNCTIONS |= {other: FUNCTIONS[name] for name, others in _OTHER_NAMES.items() for other in others}
FUNCTIONS |= {f"__{symbol}__": FUNCTIONS[name] for symbol, name in _OPERATORS.items()}
FUNCTIONS |= {f"__r{symbol}__": _reflected(FUNCTIONS[name]) for symbol, name in _OPERATORS.items()}
