"""A bias over the cached keys, and a mask over a step's new tokens."""

from __future__ import annotations

import torch
from torch import Tensor

from te_attn._core.operands import Operands
from te_attn._core.options import Options
from te_attn._torch.inference.append import Pages, capacity_of
from te_attn._torch.inference.params import InferenceParams


def check_bias_and_mask(
    params: InferenceParams, new: Operands, options: Options, batch: int, rows: int
) -> None:
    if new.bias is None and new.mask is None:
        return
    if new.mask is not None and (options.window != (-1, -1) or options.bias_type == "alibi"):
        raise ValueError(
            "inference_params is set with an 'arbitrary' mask; expected no window and no ALiBi, "
            "as a token's place in a tree is not its position. A bias can express either"
        )
    # What the step needs at the least. A compiled graph would be traced anew for each value.
    sequences = tokens = keys = 0
    if not torch.compiler.is_compiling() and params._new_tokens:
        sequences, tokens = len(params._new_tokens), max(params._new_tokens)
        keys = max(params.sequences.values())
    whole = max(batch, sequences), new.q.shape[-2], max(rows, tokens)
    if new.mask is not None:
        _check_shape("attention_mask", new.mask, (*whole, whole[2]), "new tokens")
    if new.bias is not None:
        columns = max(new.bias.shape[3], keys)
        _check_shape("core_attention_bias", new.bias, (*whole, columns), "at least all tokens")


def fit_to_bias(pages: Pages, bias: Tensor | None) -> tuple[Pages, Tensor | None]:
    """Gives the two the same number of keys. What is cut or added lies past every sequence."""
    if bias is None or bias.shape[3] in (1, capacity_of(pages)):
        return pages, bias
    keys = min(bias.shape[3], capacity_of(pages))
    if pages.table is None:
        pages = pages._replace(k=pages.k[:, :keys], v=pages.v[:, :keys])
    else:
        pages = pages._replace(table=pages.table[:, : -(-keys // pages.k.shape[1])].contiguous())
    lacking = capacity_of(pages) - bias.shape[3]
    if lacking > 0:
        return pages, torch.nn.functional.pad(bias, (0, lacking))
    return pages, bias[..., : capacity_of(pages)]


def _check_shape(name: str, given: Tensor, whole: tuple[int, ...], last_axis: str) -> None:
    sizes = zip(given.shape, whole[4 - given.dim() :], strict=True)
    if any(size != 1 and size != full for size, full in sizes):
        raise ValueError(
            f"{name} has shape {list(given.shape)}; with inference_params, expected one that "
            f"broadcasts to [batch, heads, new tokens, {last_axis}] = {list(whole)}"
        )
