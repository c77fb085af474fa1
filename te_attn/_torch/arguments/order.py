"""Lets the module take its arguments by position both with and without `softcap` among them.

Transformer Engine has `softcap` just before a flag. te_attn 0.1.0 has the flag in that place.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])


def softcap_may_be_left_out(function: Function) -> Function:
    """If the flag comes in `softcap`'s position, it and the later arguments move up by one."""
    parameters = inspect.signature(function).parameters
    names = list(parameters)
    position = names.index("softcap")
    flag, default = names[position + 1], parameters["softcap"].default

    def call(*arguments: Any, **keywords: Any) -> Any:
        if len(arguments) > position and flag not in keywords:
            before, rest = arguments[:position], arguments[position:]
            if _starts_with_flag(rest):
                arguments = (*before, keywords.pop("softcap", default), *rest)
        return function(*arguments, **keywords)

    # torch 2.9 cannot run a program that it exported strictly from tensors in *arguments.
    def forward(
        self: Any,
        query_layer: Any = None,
        key_layer: Any = None,
        value_layer: Any = None,
        *rest: Any,
        **keywords: Any,
    ) -> Any:
        entry = call if rest else function
        return entry(self, query_layer, key_layer, value_layer, *rest, **keywords)

    return cast(Function, functools.wraps(function)(forward if "query_layer" in names else call))


def _starts_with_flag(arguments: tuple[Any, ...]) -> bool:
    first = arguments[0]
    if isinstance(first, bool):
        return True
    if isinstance(first, float) or first not in (None, 0, 1):
        return False
    # This could be either. A softcap is followed by the flag, and the flag by a size or a name.
    return len(arguments) == 1 or (arguments[1] is not True and bool(arguments[1]))
