"""Recovers the dropout pattern that a seeded call uses, by making its output show the weights."""

import os
from dataclasses import replace
from unittest import mock

import torch

import te_attn
from harness.call import Call


def recover_keep(case, data, backend, attention=te_attn.attention):
    """Bool [batch, heads, seq_q, seq_kv]; meaningful wherever a key is visible."""
    if backend == "fused":
        return _from_the_same_call(case, data, attention)
    return shared_pattern(case, data.q.device)


def distinct_rows(keep, backend, axis=2):
    """Of each 8 queries, cuDNN 9.19 draws a pattern for two and repeats it; see docs/cudnn.md."""
    if backend != "fused":
        return keep
    return keep.unflatten(axis, (-1, 8)).narrow(axis + 1, 0, 2).flatten(axis, axis + 1)


def shared_pattern(case, device, backend="unfused"):
    """Our own backends key dropout on position alone, so a bare call shows any case's pattern."""
    if 0 in case.shape("bhqk"):
        return torch.zeros(case.shape("bhqk"), dtype=torch.bool, device=device)
    dtype = torch.float32 if backend == "unfused" else torch.bfloat16
    q = torch.zeros(case.batch, case.seq_q, case.heads, 8, device=device, dtype=dtype)
    k = q.new_zeros(case.batch, case.seq_kv, 1, 8)
    v = torch.eye(case.seq_kv, device=device, dtype=dtype).repeat(case.batch, 1, 1)[:, :, None]
    torch.manual_seed(case.seed)
    with te_attn.use_backend(backend), mock.patch.dict(os.environ, TE_ATTN_BATCH_INVARIANT="0"):
        out = te_attn.attention(
            q, k, v, qkv_format="bshd", attn_mask_type="no_mask", attention_dropout=case.dropout
        )
    return out.unflatten(-1, (case.heads, case.seq_kv)).transpose(1, 2) != 0


def _from_the_same_call(case, data, attention):
    """cuDNN's pattern may depend on anything, so only values change: `head_v` keys at a time."""
    flat = replace(data, q=torch.zeros_like(data.q))
    if data.bias is not None:
        flat.bias = torch.zeros_like(data.bias)
    if case.bias_type == "alibi":  # distant weights would round to 0 and look dropped
        case, flat.slopes = case.but(bias_type="no_bias"), None
    key = torch.arange(case.seq_kv, device=data.q.device)[:, None, None]
    column = torch.arange(case.head_v, device=data.q.device)
    pieces = []
    for first in range(0, max(case.seq_kv, 1), case.head_v):
        flat.v = torch.zeros_like(data.v) + (key == first + column)
        pieces.append(Call(case, flat)(attention)["out"] != 0)
    return torch.cat(pieces, dim=-1)[..., : case.seq_kv].transpose(1, 2)
