"""Attention as a function."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from te_attn._torch.arguments.call import check_call
from te_attn._torch.arguments.scores import PreparedBlockMask, PreparedMask
from te_attn._torch.autocast import permits_fp8
from te_attn._torch.op.attend import attend
from te_attn._torch.score.tracing import ScoreFn, add_score_fn
from te_attn._torch.symbolic import Traced

Mask = Tensor | Sequence[Tensor | None] | PreparedMask | PreparedBlockMask | None


def attention(
    query_layer: Tensor | None = None,
    key_layer: Tensor | None = None,
    value_layer: Tensor | None = None,
    attention_mask: Mask = None,
    *,
    qkv_format: str = "sbhd",
    attn_mask_type: str = "causal",
    attention_type: str = "self",
    window_size: Sequence[int] | None = None,
    bottom_right_diagonal: bool | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_kv: Tensor | None = None,
    cu_seqlens_q_padded: Tensor | None = None,
    cu_seqlens_kv_padded: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_kv: int | None = None,
    core_attention_bias_type: str = "no_bias",
    core_attention_bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    attention_dropout: float = 0.0,
    softmax_scale: float | None = None,
    softcap: float | None = None,
    softmax_offset: Tensor | None = None,
    qkv_layer: Tensor | None = None,
    kv_layer: Tensor | None = None,
    qkv_interleave_dim: int = -3,
    return_lse: bool = False,
    return_max_logit: bool = False,
    deterministic: bool = False,
    backend: str | None = None,
    precise: bool = False,
    batch_invariant: bool = False,
    fp8: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    score_fn: ScoreFn | None = None,
) -> Any:
    """Scaled dot-product attention, with the arguments and defaults of `DotProductAttention`.

    Heads and head sizes come from the tensors. What the module lacks or holds as state:

    Args:
        attention_dropout: Applied whenever it is positive; pass 0 for evaluation.
        softmax_offset: [heads] sink logits, each joining its head's softmax with no value.
        return_lse: Also return each row's log-sum-exp, sink included: [batch, heads, seq_q], or
            [heads, tokens] for thd. It is differentiable, and -inf for an empty or padded row.
        deterministic: Demand a backward that gives the same bits every time.
        q_descale, k_descale, v_descale: What float8_e4m3fn inputs are multiplied by: float32
            tensors that broadcast to [batch, kv_heads]. Keys and values may be e4m3 without the
            queries. The output has the queries' dtype, or else bfloat16, and no gradient.
        score_fn: FlexAttention's `(score, batch, head, q_index, kv_index)`, which gives a new
            score. docs/score-functions.md says what it may do.

    Returns:
        The output with its heads merged into the last axis. With `return_lse` or
        `return_max_logit`, a tuple of the output and those asked for, in that order.
    """
    scalars = {
        "qkv_format": qkv_format,
        "attn_mask_type": attn_mask_type,
        "attention_type": attention_type,
        "window_size": window_size,
        "bottom_right_diagonal": bottom_right_diagonal,
        "max_seqlen_q": max_seqlen_q,
        "max_seqlen_kv": max_seqlen_kv,
        "core_attention_bias_type": core_attention_bias_type,
        "attention_dropout": attention_dropout,
        "softmax_scale": softmax_scale,
        "softcap": softcap,
        "qkv_interleave_dim": qkv_interleave_dim,
        "return_lse": return_lse,
        "return_max_logit": return_max_logit,
        "deterministic": deterministic,
        "backend": backend,
        "precise": precise,
        "batch_invariant": batch_invariant,
        "fp8": fp8 or permits_fp8(),
    }
    tensors = {
        "query_layer": query_layer,
        "key_layer": key_layer,
        "value_layer": value_layer,
        "qkv_layer": qkv_layer,
        "kv_layer": kv_layer,
        "attention_mask": attention_mask,
        "cu_seqlens_q": cu_seqlens_q,
        "cu_seqlens_kv": cu_seqlens_kv,
        "cu_seqlens_q_padded": cu_seqlens_q_padded,
        "cu_seqlens_kv_padded": cu_seqlens_kv_padded,
        "core_attention_bias": core_attention_bias,
        "alibi_slopes": alibi_slopes,
        "softmax_offset": softmax_offset,
        "q_descale": q_descale,
        "k_descale": k_descale,
        "v_descale": v_descale,
    }
    if score_fn is not None:
        add_score_fn(scalars, tensors, score_fn)
    try:
        out, lse, max_logit = attend(check_call, scalars, tensors, qkv_format == "bshd", None)
    except Traced as traced:
        return traced.as_call_of(attention, tensors | scalars)
    if not return_lse:
        return (out, max_logit) if return_max_logit else out
    lse = lse.squeeze(0) if out.dim() == 2 else lse  # thd
    return (out, lse, max_logit) if return_max_logit else (out, lse)
