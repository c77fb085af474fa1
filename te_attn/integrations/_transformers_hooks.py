"""Wraps the four functions of transformers that hold what its attention interface does not pass.

Each wrapper leaves a model on another attention implementation as it was.
"""

from __future__ import annotations

import inspect
import sys
import threading
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from transformers import PreTrainedModel, masking_utils
from transformers.utils import logging

NAME = "te_attn"
# A vision or audio tower passes its cu_seqlens only to a name that has "flash" in it. Other models
# cannot have such a name, under which transformers refuses or drops their masks.
TOWER_NAME = "te_attn_flash"

_logger = logging.get_logger("transformers.te_attn")  # so that transformers' verbosity applies


@cache
def install() -> None:
    _wrap(PreTrainedModel, "_check_and_adjust_attn_implementation", _checking_support)
    _wrap(PreTrainedModel, "post_init", _renaming_towers)
    _wrap(PreTrainedModel, "set_attn_implementation", _renaming_towers)
    _wrap(masking_utils, "_preprocess_mask_arguments", _handing_over_positions)


def _wrap(owner: Any, name: str, wrapper: Callable[[Any], Any]) -> None:
    setattr(owner, name, wrapper(getattr(owner, name)))


def _checking_support(original: Callable[..., str]) -> Callable[..., str]:
    @wraps(original)
    def check(model: Any, attn_implementation: str | None, *args: Any, **kwargs: Any) -> str:
        if attn_implementation in (NAME, TOWER_NAME):
            attn_implementation = NAME  # or transformers would look for a flash kernel to import
            _announce_own_attention(type(model))
        return original(model, attn_implementation, *args, **kwargs)

    return check


def _announce_own_attention(model_class: Any) -> None:
    """Older models have one attention of their own, or a table of classes by implementation."""
    source = getattr(sys.modules.get(model_class.__module__), "__dict__", {})
    tables = [table for name, table in source.items() if name.endswith("ATTENTION_CLASSES")]
    for table in tables:
        table.setdefault(NAME, _refuse_to_build)
    if source and not tables and not model_class._can_set_attn_implementation():
        _logger.warning_once(
            f"{model_class.config_class.model_type} does not use transformers' attention "
            "interface, so it keeps its own attention and te_attn does not run"
        )


def _refuse_to_build(config: Any, *args: Any, **kwargs: Any) -> NoReturn:
    raise ValueError(
        f"The model of {type(config).__name__} does not use transformers' attention interface, so "
        'it cannot take attn_implementation="te_attn". If it has "sdpa", load it with that and '
        "call te_attn.integrations.sdpa.patch()"
    )


def _renaming_towers(original: Callable[..., None]) -> Callable[..., None]:
    @wraps(original)
    def rename(model: torch.nn.Module, *args: Any, **kwargs: Any) -> None:
        original(model, *args, **kwargs)
        by_config: dict[int, list[Any]] = {}
        for module in model.modules():
            config = vars(module).get("config")
            if getattr(config, "_attn_implementation", None) == NAME:
                by_config.setdefault(id(config), []).append(module)
        for modules in filter(_is_tower, by_config.values()):
            modules[0].config._attn_implementation_internal = TOWER_NAME

    return rename


def _is_tower(modules: list[Any]) -> bool:
    """Whether the modules that share a config attend both ways, within their own `cu_seqlens`."""
    if any(getattr(module, "is_causal", False) for module in modules):
        return False
    forwards = map(inspect.unwrap, {type(module).forward for module in modules})
    codes = (forward.__code__ for forward in forwards if inspect.isfunction(forward))
    return any("cu_seqlens" in code.co_varnames for code in codes)


class Positions(NamedTuple):
    """What a model told transformers' mask builder, which tells neither to the mask interface."""

    position_ids: Tensor  # [batch or 1, length]
    sequence_ids: Tensor | None  # if transformers found packing, which it has then not applied


_handover = threading.local()


def take_positions() -> Positions | None:
    """Those of the mask that is being built."""
    positions, _handover.positions = getattr(_handover, "positions", None), None
    return positions


def _handing_over_positions(original: Callable[..., Any]) -> Callable[..., Any]:
    """Left to transformers, packing ends up in a closure, which the compiler cannot look into."""
    takes_positions_at = list(inspect.signature(original).parameters).index("position_ids") - 1

    def preprocess(config: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(config, *args, **kwargs)
        if config._attn_implementation not in (NAME, TOWER_NAME):
            return result
        is_final, mask, sequence_ids, q_length, kv_length, *offsets = result
        is_positional = len(args) > takes_positions_at
        position_ids = args[takes_positions_at] if is_positional else kwargs.get("position_ids")
        if is_final or position_ids is None or q_length != kv_length:
            _handover.positions = None
            return result
        _handover.positions = Positions(position_ids, sequence_ids)
        return is_final, mask, None, q_length, kv_length, *offsets

    return preprocess
