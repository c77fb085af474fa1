"""A drop-in for `torch.nn.attention.flex_attention.flex_attention`. It needs no torch.compile."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.nn.attention.flex_attention import AuxOutput, AuxRequest, BlockMask

from te_attn import attention
from te_attn._torch.arguments.scalars import tensor
from te_attn._torch.score.tracing import ScoreFn
from te_attn.integrations._flex_masks import prepared
from te_attn.integrations._scalars import number
from te_attn.integrations.sdpa import _laid_out_like

__all__ = ["flex_attention"]


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: ScoreFn | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: AuxRequest | None = None,
) -> Any:
    """Attention over [batch, heads, length, head size], with FlexAttention's conventions.

    A `block_mask` is converted at its first use, which waits for the device, and again if what its
    `mask_mod` reads has changed. `kernel_options` tune torch's kernels, and are not used.
    """
    for name, each in (("query", query), ("key", key), ("value", value)):
        if tensor(name, each).dim() != 4:
            raise ValueError(
                f"{name} has shape {[*each.shape]}; expected [batch, heads, length, d]"
            )
    batch, heads, _, _ = query.shape
    if key.shape[1] != heads and not enable_gqa:
        raise ValueError(
            f"key has {key.shape[1]} heads; expected query's {heads}, or enable_gqa=True"
        )
    if return_aux is not None and return_lse:
        raise ValueError("return_lse is set; expected False with return_aux")
    if return_aux is not None and return_aux.max_scores:
        raise NotImplementedError("return_aux asks for max_scores, which te_attn does not return")
    if block_mask is not None and not isinstance(block_mask, BlockMask):
        raise TypeError(f"block_mask is a {type(block_mask).__name__}; expected a BlockMask")
    if key.shape[0] == value.shape[0] == 1:  # one cache for the whole batch
        key, value = key.expand(batch, -1, -1, -1), value.expand(batch, -1, -1, -1)

    wants_lse = return_lse or (return_aux is not None and return_aux.lse)
    result = attention(
        query.transpose(1, 2),
        key.transpose(1, 2),
        value.transpose(1, 2),
        None if block_mask is None else prepared(block_mask, batch, heads),
        qkv_format="bshd",
        attn_mask_type="no_mask" if block_mask is None else "arbitrary",
        attention_type="cross",
        softmax_scale=number("scale", scale),
        score_fn=score_mod,
        return_lse=wants_lse,
    )
    out, lse = result if wants_lse else (result, None)
    out = _laid_out_like(query, out.unflatten(-1, (heads, value.shape[3])).transpose(1, 2))
    if return_aux is not None:
        return out, AuxOutput(lse=lse, max_scores=None)
    return (out, lse) if return_lse else out
