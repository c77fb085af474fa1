"""What flash-attn documents that it computes, in float64."""

import math

import torch


def formula(q, k, v, **settings):
    """The output and the log-sum-exp of one sequence of [length, heads, d]."""
    k, v = (tensor.double().repeat_interleave(q.size(1) // k.size(1), 1) for tensor in (k, v))
    scale = settings.get("softmax_scale", q.size(2) ** -0.5)
    scores = torch.einsum("qhd,khd->hqk", q.double(), k) * scale
    if cap := settings.get("softcap"):
        scores = cap * (scores / cap).tanh()
    distance = (torch.arange(-len(k), 0) - torch.arange(-len(q), 0)[:, None]).to(q.device)
    if "alibi_slopes" in settings:
        scores = scores - settings["alibi_slopes"][:, None, None] * distance.abs()
    left, right = (math.inf if n < 0 else n for n in settings.get("window_size", (-1, -1)))
    hidden = (distance < -left) | (distance > (0 if settings.get("causal") else right))
    scores = scores.masked_fill(hidden, -math.inf)
    if "learnable_sink" in settings:  # one more key, with a value of zero
        sinks = settings["learnable_sink"].double()[:, None, None].expand(-1, len(q), 1)
        scores, v = torch.cat([scores, sinks], -1), torch.cat([v, v.new_zeros(1, *v.shape[1:])])
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1).nan_to_num(), v), scores.logsumexp(-1)


def each(queries, keys, values, **settings):
    sequences = zip(queries, keys, values, strict=True)
    return [formula(*sequence, **settings)[0] for sequence in sequences]
