"""Keeps a checkpoint's rerun on the backend of its first run, where there is dropout.

Backends agree on everything but which scores they drop. A rerun may well choose otherwise:
`use_backend` may have ended since, or the environment changed.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from te_attn._core.operands import PLACES, Operands
from te_attn._core.options import Options

MAX_REMEMBERED = 16384
_SEED = PLACES["seed"]

# Each run is recorded twice: under the kind of call and the generator's state, which checkpoints
# restore; and under the kind alone, for a compiled graph, which reruns with a saved seed.
_backends: OrderedDict[Hashable, str] = OrderedDict()


def _kind(operands: Operands, options: Options) -> int:
    is_diagonal = operands.q_offsets is operands.kv_offsets  # this tells a ring's blocks apart
    key_shape = None if operands.k is None else operands.k.shape
    return hash((options, operands.q.shape, key_shape, operands.q.device, is_diagonal))


def _state_reader(device: torch.device) -> Callable[[Sequence[Any]], Hashable]:
    if device.type != "cuda":
        return lambda operands: int(operands[_SEED][0])
    generator = torch.cuda.default_generators[device.index]
    is_capturing = torch.cuda.is_current_stream_capturing
    return lambda _: is_capturing() or (generator.initial_seed(), generator.get_offset())


def recorder(operands: Operands, options: Options) -> Callable[[Sequence[Any], str], None]:
    """A function to call after each run of a plan, with its operands and its backend."""
    kind, read_state = _kind(operands, options), _state_reader(operands.q.device)

    def record(operands: Sequence[Any], backend: str) -> None:
        for key in (kind, read_state(operands)), kind:
            _backends.pop(key, None)  # so that it is the newest
            _backends[key] = backend
        while len(_backends) > MAX_REMEMBERED:
            _backends.popitem(last=False)

    return record


def recall(operands: Operands, options: Options) -> str | None:
    kind, state = _kind(operands, options), _state_reader(operands.q.device)(operands)
    return _backends.get((kind, state)) or _backends.get(kind)
