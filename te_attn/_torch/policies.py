"""Transformer Engine's policies, which give each sequence of a `thd` batch its own mask.

Each distinct mask is an ordinary call on the whole buffer, in which the other sequences are gaps.
Gaps cost no scores and give zeros, so the calls' outputs add up.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from te_attn._core.operands import Operands, Rows, row_operands
from te_attn._core.options import FORMATS, Options
from te_attn._torch.arguments import options as check
from te_attn._torch.arguments.rows import integers
from te_attn._torch.arguments.scalars import choice
from te_attn._torch.op.attend import attend_checked
from te_attn._torch.op.steps import draw_seed
from te_attn._torch.selection.choices import current_settings
from te_attn._torch.selection.record import Record
from te_attn._torch.warn import warn

DISPATCHES = ("auto", "grouped")
_NAME = "thd_attention_policies"
_REQUIRED_KEYS = {"sequence_ids", "mask_type", "window_size"}
_OPTIONAL_KEYS = {"bottom_right_diagonal"}

_Mask = tuple[str, tuple[int, int], bool]  # the `mask_type`, `window` and `bottom_right` of Options


def check_policy_call(qkv_format: object, **excluded: object) -> None:
    for name, value in excluded.items():
        if value is not None:
            raise ValueError(f"{name} is set; expected None with {_NAME}")
    if choice("qkv_format", qkv_format, FORMATS) != "thd":
        raise ValueError(f"qkv_format is {qkv_format!r}; expected 'thd' with {_NAME}")


def attend_by_policy(
    policies: Any, whole: Operands, options: Options, record: Record
) -> tuple[Tensor, None, Tensor | None]:
    """The output, no lse, and the max logit. `options.bottom_right` is the policies' default."""
    batch = whole.q_cu_seqlens.shape[0] - 1
    if options.dropout and whole.seed is None:  # one, so that the pattern is a plain call's
        whole = whole._replace(seed=draw_seed(whole.q))
    ids_by_mask = _read(policies, options.bottom_right)
    _check_ids([ids for each in ids_by_mask.values() for ids in each], batch)
    selections = [_selected(each, batch, whole.q.device) for each in ids_by_mask.values()]

    # Ids on a GPU are not read back, so NaN has to show that they missed a sequence.
    is_complete = torch.stack(selections).any(0).all()
    out = torch.where(is_complete, 0.0, torch.nan).to(whole.q.dtype)
    max_logit = None
    for (mask_type, window, bottom_right), selected in zip(ids_by_mask, selections, strict=True):
        q_rows = _only(whole.q_cu_seqlens, whole.q_starts, selected)
        kv_rows = _only(whole.kv_cu_seqlens, whole.kv_starts, selected)
        operands = whole._replace(**row_operands(q_rows, kv_rows))
        own = options._replace(mask_type=mask_type, window=window, bottom_right=bottom_right)
        part, _, largest = attend_checked(operands, own, record)
        out = out + part
        if largest is not None:
            max_logit = largest if max_logit is None else max_logit.maximum(largest)
    return out, None, max_logit


def _read(policies: Any, bottom_right: bool) -> dict[_Mask, list[Tensor]]:
    """The ids of the sequences that have each mask."""
    if not isinstance(policies, (list, tuple)):
        raise TypeError(f"{_NAME} is of type {type(policies).__name__}; expected a list of dicts")
    if not policies:
        raise ValueError(f"{_NAME} is empty; expected at least one policy, or None")
    ids_by_mask: dict[_Mask, list[Tensor]] = {}
    for index, policy in enumerate(policies):
        name = f"{_NAME}[{index}]"
        if not isinstance(policy, Mapping):
            raise TypeError(f"{name} is of type {type(policy).__name__}; expected a dict")
        if set(policy) - _OPTIONAL_KEYS != _REQUIRED_KEYS:
            raise ValueError(
                f"{name} has the keys {list(policy)}; expected sequence_ids, mask_type and "
                "window_size, and optionally bottom_right_diagonal"
            )
        ids = integers(f"{name}['sequence_ids']", policy["sequence_ids"])
        if ids.dim() != 1:
            raise ValueError(f"{name}['sequence_ids'] has shape {[*ids.shape]}; expected one axis")
        ids_by_mask.setdefault(_read_mask(name, policy, bottom_right), []).append(ids)
    return ids_by_mask


def _read_mask(name: str, policy: Mapping[str, Any], bottom_right: bool) -> _Mask:
    mask_type = check.mask_type(policy["mask_type"])
    if "padding" not in mask_type:
        raise ValueError(f"{name}['mask_type'] is {mask_type!r}; expected a padding type")
    diagonal = policy.get("bottom_right_diagonal")
    if diagonal is not None and not isinstance(diagonal, bool):
        raise TypeError(f"{name}['bottom_right_diagonal'] is {diagonal!r}; expected a bool or None")
    diagonal = bottom_right if diagonal is None else diagonal
    window, diagonal, warning = check.band(mask_type, policy["window_size"], diagonal)
    if warning:
        warn(warning)
    return mask_type, window, diagonal


def _check_ids(all_ids: list[Tensor], batch: int) -> None:
    expected = f"expected each of the {batch} sequences exactly once"
    count = sum([ids.shape[0] for ids in all_ids])
    if count != batch:
        raise ValueError(f"{_NAME} hold {count} sequence_ids; {expected}")
    if torch.compiler.is_compiling() or not all(map(_may_read, all_ids)):
        return
    named = Counter(sequence for ids in all_ids for sequence in ids.tolist())
    for sequence in range(batch):
        if (times := named[sequence]) != 1:
            raise ValueError(f"{_NAME} name sequence {sequence} {times} times; {expected}")


def _may_read(ids: Tensor) -> bool:
    if type(ids) is not Tensor or ids.is_meta:
        return False
    if ids.is_cuda:
        return current_settings().check_values and not torch.cuda.is_current_stream_capturing()
    return True


def _selected(all_ids: list[Tensor], batch: int, device: torch.device) -> Tensor:
    """Bool [batch]. An id out of range lands in a spare place at either end."""
    places = torch.cat([ids.to(device, torch.int64) for ids in all_ids]).clamp(-1, batch) + 1
    return places.new_zeros(batch + 2, dtype=torch.bool).index_fill(0, places, True)[1:-1]


def _only(cu_seqlens: Tensor, starts: Tensor | None, selected: Tensor) -> Rows:
    totals = (cu_seqlens.diff() * selected).cumsum(0, dtype=torch.int32)
    return Rows(torch.nn.functional.pad(totals, (1, 0)), cu_seqlens if starts is None else starts)
