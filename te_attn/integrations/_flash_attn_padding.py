"""flash-attn's helpers that take padding out of a batch and put it back."""

from __future__ import annotations

import torch
from torch import Tensor

from te_attn.integrations._flash_attn_calls import running_total


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Keeps the tokens of [batch, seq, ...] that either mask marks. It waits for the GPU.

    Returns those tokens, their indices in the flattened batch, `cu_seqlens`, the longest length,
    and each sequence's count in `attention_mask` alone, for `seqused_q` or `seqused_k`.
    """
    for name, mask in (("attention_mask", attention_mask), ("unused_mask", unused_mask)):
        if mask is not None and mask.shape != hidden_states.shape[:2]:
            expected = list(hidden_states.shape[:2])
            raise ValueError(f"{name} has shape {list(mask.shape)}; expected {expected}")
    is_used = attention_mask.bool()
    is_kept = is_used if unused_mask is None else is_used | unused_mask.bool()
    indices, lengths = is_kept.flatten().nonzero().flatten(), is_kept.sum(1)
    longest = int(lengths.max()) if len(lengths) else 0
    tokens = hidden_states.flatten(0, 1).index_select(0, indices)
    return tokens, indices, running_total(lengths), longest, is_used.sum(1, dtype=torch.int32)


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undoes `unpad_input`: [tokens, ...] to [batch, seqlen, ...], with zeros for padding."""
    padded = hidden_states.new_zeros(batch * seqlen, *hidden_states.shape[1:])
    return padded.index_copy_(0, indices.long(), hidden_states).unflatten(0, (batch, seqlen))
