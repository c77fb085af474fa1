"""Puts the SDPA drop-in in the place of torch's function, and takes it out again."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.compiler import config as compiler_config
from torch.nn import functional
from torch.nn.attention.bias import CausalBias, CausalVariant

from te_attn import NoBackendError
from te_attn._torch.internals import constant_when_compiled, script_as, torch_sdpa
from te_attn._torch.symbolic import find_tracer
from te_attn._torch.warn import warn


class _Process:
    """What all patches share. The first changes torch, and the last to be undone restores it."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.patches: set[Patch] = set()
        self.restore = ExitStack()
        self.drop_in: Callable[..., Tensor] | None = None
        self.has_warned = False


_process = _Process()


class Patch:
    """In force from its creation until `undo`, or the end of its `with` block."""

    def __init__(self, drop_in: Callable[..., Tensor]) -> None:
        with _process.lock:
            if not _process.patches:
                _change_torch(_process.restore)
                _process.drop_in, _process.has_warned = drop_in, False
            _process.patches.add(self)

    def undo(self) -> None:
        with _process.lock:
            _process.patches.discard(self)
            if not _process.patches:
                _process.drop_in = None
                _process.restore.close()

    def __enter__(self) -> Patch:
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


def _change_torch(restore: ExitStack) -> None:
    current = functional.scaled_dot_product_attention
    if current not in (torch_sdpa, scaled_dot_product_attention):
        raise RuntimeError(
            f"torch's scaled_dot_product_attention has been replaced by {current!r}, which "
            "patch() would bypass; call patch() first"
        )
    torch.overrides.get_overridable_functions()  # torch lists these once, and must find its own
    script_as(scaled_dot_product_attention, "aten::scaled_dot_product_attention")
    restore.callback(setattr, functional, "scaled_dot_product_attention", torch_sdpa)
    functional.scaled_dot_product_attention = scaled_dot_product_attention  # type: ignore[assignment]

    # In eval(), torch.nn's layers would run a fused layer that makes no call to SDPA.
    mha = torch.backends.mha
    restore.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
    mha.set_fastpath_enabled(False)

    # The compiler's caches on disk do not look inside multi_head_attention_forward.
    restore.callback(setattr, compiler_config, "cache_key_tag", compiler_config.cache_key_tag)
    compiler_config.cache_key_tag += "+te_attn"


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """te_attn's while a patch is in force, and otherwise torch's: importers may outlast a patch."""
    keywords: dict[str, Any] = {"scale": scale, "enable_gqa": enable_gqa}
    arguments = query, key, value, attn_mask, dropout_p, is_causal
    if tracer := find_tracer((query, key, value)):  # so that the graph, too, follows the patch
        return tracer.create_proxy(
            "call_function", scaled_dot_product_attention, arguments, keywords
        )
    reason = None
    if (drop_in := _process.drop_in) is not None:
        try:
            return drop_in(*arguments, **keywords)
        except (TypeError, ValueError, NotImplementedError, NoBackendError) as error:
            reason = error.args[0] if error.args else type(error).__name__
        if isinstance(attn_mask, CausalBias):  # it does not know torch's function under a patch
            attn_mask = _as_mask(attn_mask, query.device)
    out = torch_sdpa(query, key, value, attn_mask, dropout_p, is_causal, **keywords)
    if reason is not None:  # only now: a call that torch refuses too gets torch's error alone
        _warn_once(reason)
    return out


def _as_mask(bias: CausalBias, device: torch.device) -> Tensor:
    rows, keys = bias.seq_len_q, bias.seq_len_kv
    diagonal = keys - rows if bias.variant == CausalVariant.LOWER_RIGHT else 0
    return torch.ones(rows, keys, dtype=torch.bool, device=device).tril(diagonal)


@constant_when_compiled
def _warn_once(reason: str) -> None:
    if not _process.has_warned:
        _process.has_warned = True
        warn(f"te_attn left a call of scaled_dot_product_attention to torch: {reason}")
