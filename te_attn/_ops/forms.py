"""The form of a call, and the one cache of what was done for each form.

Two calls have the same form if they differ only in their tensors' addresses and values.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import torch

from te_attn import _extension
from te_attn._backends import flash
from te_attn._environment import reader
from te_attn._selection import cache, settings

MAX_REMEMBERED = 2048
ORDINARY = (torch.Tensor, torch.nn.Parameter)

known: dict[Hashable, Any] = {}
forget = known.clear


def _tensor_reader(reads_flags: bool) -> Callable[[tuple[Any, ...]], bytes | None]:
    """See csrc/bindings/form.h."""
    make = _extension.part("form_reader")
    current_device = getattr(torch._C, "_cuda_getDevice", None)
    return make(ORDINARY, current_device, reads_flags) if make else lambda _: None


of_arguments = _tensor_reader(reads_flags=True)
of_plain_tensors = _tensor_reader(reads_flags=False)
of_kernel_switches = reader(flash.VARIABLES)
_read_variables = reader((*settings.VARIABLES, *flash.VARIABLES))


def of_surroundings() -> Hashable:
    """All that a backend is chosen and steered by, besides the call's arguments."""
    is_deterministic = torch.are_deterministic_algorithms_enabled()
    return settings.current_override(), _read_variables(), is_deterministic, cache.revision


def remember(form: Hashable, work: object) -> None:
    if len(known) >= MAX_REMEMBERED:
        forget()
    known[form] = work
