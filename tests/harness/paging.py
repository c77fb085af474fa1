"""Runs a case as one step of decoding over a paged cache."""

import torch

import te_attn

SETTINGS = ("qkv_format", "window_size", "softmax_scale", "softcap", "return_max_logit")


def through_pages(case, data, queries):
    """Stands in for `te_attn.attention`. Each sequence's last keys arrive with its queries."""
    cache = te_attn.InferenceParams(
        *(case.batch, case.seq_kv, case.kv_heads, case.head_qk, case.torch_dtype, case.head_v),
        is_paged=True,
        page_size=case.page_size,
        values_in_keys=case.values_in_keys,
        device=data.q.device,
    )
    earlier = [total - new for total, new in zip(case.lengths_kv, case.lengths_q, strict=True)]
    halves = [count // 2 for count in earlier]
    # In two steps, so that the sequences' pages interleave.
    for starts, ends in (([0] * case.batch, halves), (halves, earlier)):
        cache.pre_step({row: ends[row] - starts[row] for row in range(case.batch)})
        cache.step(1, *_as_stored(case, *_keys_and_values(data, starts, case.seq_kv)), "bshd")
    cache.pre_step(dict(enumerate(case.lengths_q)))
    new = [queries.store(tensor) for tensor in _keys_and_values(data, earlier, case.seq_q)]

    def attention(q, *unpaged, **keywords):
        module = te_attn.DotProductAttention(
            case.heads,
            (case.head_qk, case.head_v),
            case.kv_heads,
            attn_mask_type="padding_causal",
            softmax_type=case.softmax_type,
            **{name: keywords[name] for name in SETTINGS},
        )
        if data.sink is not None:
            module.softmax_offset = torch.nn.Parameter(data.sink, requires_grad=False)
        alibi = {name: keywords[name] for name in ("core_attention_bias_type", "alibi_slopes")}
        return module(q, *_as_stored(case, *new), inference_params=cache, **alibi)

    return attention


def _as_stored(case, k, v):
    return k, k[..., : case.head_v] if case.values_in_keys else v


def _keys_and_values(data, starts, rows):
    """Of each sequence, this many rows from its start on."""
    return [
        torch.stack([row.roll(-start, 0)[:rows] for row, start in zip(tensor, starts, strict=True)])
        for tensor in (data.k, data.v)
    ]
