"""A 16-bit tiled kernel's arithmetic in torch, with the least exact choice at every step.

It lets the CPU show that the error rule admits what GPUs compute.
"""

import math

import torch

from harness.reference import largest, solve

KEYS_IN_A_TILE = 128
STALE_MAXIMUM = 1.3  # the shift is this far below the row's maximum, so no weight is exactly 1


def emulate(case, data, keep=None, skipped=None):
    """The results by name. `skipped` is a bool mask of scores that a faulty kernel leaves out."""
    exact = solve(case, data, keep)
    q, k, v, dout = (tensor.float() for tensor in (exact.q, exact.k, exact.v, exact.dout))
    dropout = torch.as_tensor(exact.dropout).float()

    def rounded(tensor):
        return tensor.to(case.torch_dtype).float()

    scores, slope = case.softmax_scale * (q @ k.mT), 1
    if case.softcap:
        tanh = torch.tanh(scores / case.softcap).half().float()  # as exact as tanh.approx must be
        scores, slope = case.softcap * tanh, 1 - tanh.square()
    hidden = exact.scores == -math.inf
    scores = (scores + exact.bias.float()).masked_fill(hidden, -math.inf)
    if skipped is not None:
        scores = scores.masked_fill(skipped, -math.inf)
    fixed_sink = torch.full((case.heads,), -math.inf if case.softmax_type == "vanilla" else 0.0)
    sink = (fixed_sink if data.sink is None else data.sink)[:, None, None].expand(
        case.shape("bhq1")
    )

    lse = torch.cat([scores, sink], -1).logsumexp(-1, keepdim=True)
    out = q.new_zeros(*q.shape[:3], case.head_v)
    for first in range(0, case.seq_kv, KEYS_IN_A_TILE):
        tile = slice(first, first + KEYS_IN_A_TILE)
        shift = largest(scores[..., tile])[..., None] - STALE_MAXIMUM
        weights = _exp_of_difference(scores[..., tile], shift)
        kept = dropout.expand_as(scores)[..., tile]
        share = _exp_of_difference(shift, lse)
        out += rounded(share * ((rounded(weights) * kept) @ v[:, :, tile]))
    out = rounded(out)
    results = {
        "out": out.transpose(1, 2),
        "lse": lse.squeeze(-1).masked_fill(~data.real_q[:, None], -math.inf),
        "max_logit": rounded(largest(scores.transpose(0, 1).flatten(1))),
    }

    def by_key_head(gradient):
        groups = rounded(gradient).unflatten(1, (case.kv_heads, case.heads // case.kv_heads))
        return rounded(groups.sum(2)).transpose(1, 2)

    probs, delta = _exp_of_difference(scores, lse), (dout * out).sum(-1, keepdim=True)
    if case.lse:
        delta -= data.dlse.masked_fill(~data.real_q[:, None], 0)[..., None]
    dscores = probs * (dropout * (dout @ v.mT) - delta)
    dproducts = rounded(dscores * slope * case.softmax_scale)
    results["dq"] = rounded(dproducts @ k).transpose(1, 2)
    results["dk"] = by_key_head(dproducts.mT @ q)
    results["dv"] = by_key_head(rounded(probs * dropout).mT @ dout)
    results["dsink"] = -(_exp_of_difference(sink, lse) * delta).sum((0, 2, 3))
    if data.bias is not None:
        results["dbias"] = rounded(rounded(dscores).sum_to_size(data.bias.shape) * case.bias_scale)
    return {name: results[name] for name in exact.results}


def _exp_of_difference(scores, shift):
    return torch.exp(scores - shift.nan_to_num(neginf=0))
