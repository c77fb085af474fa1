"""The form of a call, and the one cache of what was done for each form.

Two calls have the same form if they differ only in their tensors' addresses and values.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import torch

from te_attn import _extension
from te_attn._backends import flash
from te_attn._selection import cache, settings

MAX_REMEMBERED = 2048
ORDINARY = (torch.Tensor, torch.nn.Parameter)

known: dict[Hashable, Any] = {}
forget = known.clear

# Takes a tuple of tensors, integers and None, and ORDINARY. See csrc/bindings/form.h.
of_values: Callable[..., bytes | None] = _extension.part("form_of") or (lambda *_: None)


def of_launch() -> Hashable:
    """What a backend reads besides its arguments."""
    return flash.read_variables(), torch.cuda.is_initialized() and torch._C._cuda_getDevice()


def of_choice() -> Hashable:
    """What the choice of a backend depends on besides the call's arguments."""
    is_deterministic = torch.are_deterministic_algorithms_enabled()
    return settings.current_override(), settings.read_variables(), is_deterministic, cache.revision


def remember(form: Hashable, work: object) -> None:
    if len(known) >= MAX_REMEMBERED:
        forget()
    known[form] = work
