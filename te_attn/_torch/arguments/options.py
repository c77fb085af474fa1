"""Turns the arguments that are not tensors into `Options`."""

from __future__ import annotations

from typing import Any

from te_attn._core.options import BIAS_TYPES, FORMATS, MASK_TYPES, Options
from te_attn._core.selection.settings import backend_name, read_settings
from te_attn._torch.arguments.scalars import choice, flag, integer, real
from te_attn._torch.internals import constant_when_compiled

UNBOUNDED = 1 << 29  # no sequence is as long
_LARGEST = 3e38  # that float32 holds
IF_POSSIBLE = "if possible"  # the drop-ins' `batch_invariant`: a call that flash refuses still runs


def mask_type(value: object) -> str:
    if isinstance(value, str):
        spelled = value.lower().replace(",", "_").replace("causal_padding", "padding_causal")
        value = spelled if spelled in MASK_TYPES else value
    return choice("attn_mask_type", value, MASK_TYPES)


def reads_mask(mask: str) -> bool:
    return "padding" in mask or mask == "arbitrary"


def with_padding(mask: str) -> str:
    """The type that also allows for padded rows."""
    if reads_mask(mask):
        return mask
    return "padding" if mask == "no_mask" else f"padding_{mask}"


def window(value: Any, mask: str) -> tuple[tuple[int, int], str]:
    """The window that Transformer Engine would use, and a warning if that is not the one given."""
    is_causal = "causal" in mask
    if value is None:
        return ((-1, 0) if is_causal else (-1, -1)), ""
    if not isinstance(value, (tuple, list)) or len(value) != 2:
        raise TypeError(f"window_size is {value!r}; expected a pair (left, right)")
    left, right = integer("window_size[0]", value[0], -1), integer("window_size[1]", value[1], -1)
    if (left == -1 and right > 0) or (left >= 0 and right == -1 and not is_causal):
        raise ValueError(
            f"window_size is {(left, right)}; expected both bounds to be at least 0. "
            "For a window that is open on one side, give sys.maxsize there"
        )
    used = (left, 0) if is_causal else (-1, -1) if left == -1 else (left, right)
    if used == (left, right):
        return used, ""
    return used, f"window_size {(left, right)} is taken as {used} under attn_mask_type {mask!r}"


def band(mask: str, window_size: Any, bottom_right: object) -> tuple[tuple[int, int], bool, str]:
    """The window and the diagonal's corner as `Options` has them, and `window`'s warning."""
    (left, right), warning = window(window_size, mask)
    if "causal" in mask:
        bottom_right = "bottom_right" in mask
    bounds = (left if left < UNBOUNDED else -1, right if right < UNBOUNDED else -1)
    return bounds, bottom_right is None or bool(bottom_right), warning


def dropout(value: object) -> float:
    if value is False:  # as from `training and 0.1`
        return 0.0
    return real("attention_dropout", value, 0, 1, "a probability, at least 0 and under 1")


def scale(value: object) -> float | None:
    if value is None:
        return None
    return real("softmax_scale", value, -_LARGEST, _LARGEST, "a finite number")


def score_cap(value: object) -> float:
    if value is None or value is False:
        return 0.0
    return real("softcap", value, 0, _LARGEST, "a positive finite number, or None")


@constant_when_compiled  # it changes what a graph saves, so a graph keeps what it was traced with
def _is_precise_everywhere() -> bool:
    return read_settings(None).precise


def read_options(
    *,
    qkv_format: object,
    attn_mask_type: object,
    window_size: object = None,
    bottom_right_diagonal: object = None,
    core_attention_bias_type: object = "no_bias",
    attention_dropout: object = 0.0,
    softmax_scale: object = None,
    softcap: object = None,
    return_lse: object = False,
    return_max_logit: object = False,
    deterministic: object = False,
    backend: object = None,
    precise: object = False,
    batch_invariant: object = False,
    fp8: object = False,
    score_function: str | None = None,
) -> tuple[Options, list[str]]:
    """The options, and any warnings."""
    tensor_format = choice("qkv_format", qkv_format, FORMATS)
    mask = mask_type(attn_mask_type)
    if tensor_format == "thd" and (padded := with_padding(mask)) != mask:
        raise ValueError(f"attn_mask_type is {mask!r}; qkv_format 'thd' expects {padded!r}")
    bounds, bottom_right, warning = band(mask, window_size, bottom_right_diagonal)
    if_possible = batch_invariant == IF_POSSIBLE
    options = Options(
        q_format=tensor_format,
        kv_format=tensor_format,
        mask_type=mask,
        window=bounds,
        bottom_right=bottom_right,
        scale=scale(softmax_scale),
        softcap=score_cap(softcap),
        bias_type=choice("core_attention_bias_type", core_attention_bias_type, BIAS_TYPES),
        dropout=dropout(attention_dropout),
        return_lse=bool(return_lse),
        return_max_logit=bool(return_max_logit),
        deterministic=bool(deterministic),
        backend=backend_name("backend", backend),
        precise=flag("precise", precise) or _is_precise_everywhere(),
        batch_invariant=not if_possible and flag("batch_invariant", batch_invariant),
        invariant_if_possible=if_possible,
        fp8=flag("fp8", fp8),
        score_function=score_function,
    )
    return options, [warning] if warning else []
