"""Attention with a mask over a step's new tokens, such as the tree of speculative decoding.

Every new token sees all earlier ones, so those need no mask and are read at the speed of any other
step. The new tokens then attend to each other, and the two results are merged.
"""

from __future__ import annotations

import torch
from torch import Tensor

from te_attn._core.operands import Operands
from te_attn._core.options import Options
from te_attn._torch.inference.append import as_stored
from te_attn._torch.op.attend import Result, attend_checked
from te_attn._torch.selection.record import Record


def attend_tree(new: Operands, cached: Operands, options: Options, record: Record) -> Result:
    """`new` is the call as it was made, and `cached` and `options` the same over the cache."""
    options = options._replace(return_lse=True)
    earlier = cached.kv_cu_seqlens - cached.q_cu_seqlens
    over_earlier = cached._replace(kv_cu_seqlens=earlier, mask=None, packed_mask=None)
    out, lse, max_logit = attend_checked(over_earlier, options, record)

    rows = options.max_seqlen_q
    among_new = cached._replace(
        k=as_stored(new.k, cached.k.dtype, cached.k_descale),
        v=as_stored(new.v, cached.v.dtype, cached.v_descale),
        bias=_bias_among_new(cached.bias, earlier.diff(), rows),
        sink=None,
        page_table=None,
        kv_cu_seqlens=cached.q_cu_seqlens,
        kv_offsets=cached.q_offsets,
    )
    options = options._replace(
        kv_format=options.q_format, mask_type="arbitrary", max_seqlen_kv=rows
    )
    new_out, new_lse, new_max_logit = attend_checked(among_new, options)

    share = (new_lse - lse).sigmoid().nan_to_num(0)  # NaN where neither has a key
    share = share.permute(2, 0, 1) if options.q_format == "sbhd" else share.mT
    by_head = (*share.shape, out.shape[-1] // share.shape[-1])
    first, second = (x.reshape(by_head).to(share.dtype) for x in (out, new_out))
    merged = first.lerp(second, share[..., None]).to(out.dtype).reshape(out.shape)
    if max_logit is not None and new_max_logit is not None:
        max_logit = max_logit.maximum(new_max_logit)
    return merged, lse.logaddexp(new_lse), max_logit


def _bias_among_new(bias: Tensor | None, starts: Tensor, rows: int | None) -> Tensor | None:
    if bias is None or bias.shape[3] == 1:
        return bias
    keys = starts[:, None, None, None] + torch.arange(rows or 0, device=bias.device)
    return bias.take_along_dim(keys.clamp(max=bias.shape[3] - 1), 3)
