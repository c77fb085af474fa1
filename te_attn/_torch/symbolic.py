"""Under `torch.fx.symbolic_trace`, a call becomes one node of the graph.

A proxy has no shape to check. It is looked for only once a call has missed the plan cache.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from typing import Any

from torch.fx import Proxy
from torch.nn import Module


class Traced(Exception):
    """Carries the tracer out to the public function or module that was called."""

    def __init__(self, tracer: Any) -> None:
        self.tracer = tracer

    def as_call_of(self, target: Callable[..., Any], values: dict[str, Any]) -> Any:
        """The node's proxy. Of the `values`, it is given those that `target` takes."""
        if "score_function" in values:
            raise TypeError("a graph of torch.fx cannot hold a score function; use torch.export")
        if not isinstance(target, Module):
            return self.tracer.create_proxy("call_function", target, (), values)
        names = inspect.signature(target.forward).parameters
        keywords = {name: value for name, value in values.items() if name in names}
        path = self.tracer.path_of_module(target)
        return self.tracer.create_proxy("call_module", path, (), keywords)


def find_tracer(values: Iterable[object]) -> Any:
    """That of the first proxy, or None."""
    tracers = [value.tracer for value in values if isinstance(value, Proxy)]
    return tracers[0] if tracers else None
