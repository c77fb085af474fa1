"""Keeps a checkpoint's rerun on the backend of its first run, where there is dropout.

Backends agree on everything but which scores they drop. A rerun may well choose otherwise:
`use_backend` may have ended since, or the environment changed.
"""

from __future__ import annotations

import threading
from collections.abc import Hashable

import torch

from te_attn._backends.base import Inputs
from te_attn._options import Options

MAX_REMEMBERED = 16384

_lock = threading.Lock()
_backends: dict[Hashable, str] = {}


def _keys(inputs: Inputs, options: Options) -> tuple[Hashable, Hashable]:
    """The call's identity, then a looser one for a compiled graph, which reruns with a saved seed.

    Checkpoints restore the generator, so its state tells a call from others of the same shape.
    """
    q = inputs.q
    is_diagonal = inputs.q_rows.offsets is inputs.kv_rows.offsets  # the blocks of a ring differ so
    kind = (options, q.shape, inputs.k.shape, q.device, is_diagonal)
    if q.is_cpu:
        return (kind, None if inputs.seed is None else int(inputs.seed[0])), kind
    if torch.cuda.is_current_stream_capturing():
        return kind, kind
    generator = torch.cuda.default_generators[q.get_device()]
    return (kind, generator.initial_seed(), generator.get_offset()), kind


def remember(inputs: Inputs, options: Options, backend: str) -> None:
    with _lock:
        for key in _keys(inputs, options):
            _backends.pop(key, None)
            _backends[key] = backend
        while len(_backends) > MAX_REMEMBERED:
            del _backends[next(iter(_backends))]


def recall(inputs: Inputs, options: Options) -> str | None:
    exact, loose = _keys(inputs, options)
    return _backends.get(exact) or _backends.get(loose)
