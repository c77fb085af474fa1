"""Attention written straight from its definition, in float64. It shares no code with te_attn."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass
class Solution:
    """A case's results by name, and the values on the way to them."""

    results: dict
    q: Tensor  # [batch, heads, seq, d] with zeros for padding, as are k, v and dout
    k: Tensor
    v: Tensor
    dout: Tensor
    capped: Tensor  # [batch, heads, seq_q, seq_kv]: the scaled products after softcap
    bias: Tensor  # what is added to them; it broadcasts
    scores: Tensor  # their sum, with -inf where a key is not visible
    probs: Tensor  # before dropout
    sink_probs: Tensor  # [batch, heads, seq_q, 1], as is lse
    lse: Tensor
    dropout: Tensor | float  # the factor of each probability


def reference(case, data, keep=None):
    """Every result of the case, by name. `keep` is the dropout pattern."""
    return solve(case, data, keep).results


def solve(case, data, keep=None):
    leaves = _leaves(case, data)
    q, k, v = (_by_query_head(case, leaves[name]) for name in "qkv")
    dout = _by_query_head(case, _cleared(data.dout, data.real_q))
    capped = case.softmax_scale * (q @ k.mT)
    if case.softcap:
        capped = case.softcap * torch.tanh(capped / case.softcap)
    distance = _distance(case, data)
    bias = _bias(case, data, leaves.get("bias"), distance)
    scores = (capped + bias).masked_fill(~_visible(case, data, distance), -math.inf)
    probs, sink_probs, lse = _softmax(case, scores, leaves.get("sink"))
    dropout = 1.0 if keep is None else keep.double() / (1 - case.dropout)

    results = {"out": ((probs * dropout) @ v).transpose(1, 2)}
    if case.lse:
        results["lse"] = lse.squeeze(-1).masked_fill(~data.real_q[:, None], -math.inf)
    if case.max_logit:
        results["max_logit"] = largest(scores.detach().transpose(0, 1).flatten(1))
    if case.train:
        outputs, upstream = [results["out"]], [dout.transpose(1, 2)]
        if case.lse:
            outputs.append(results["lse"])
            upstream.append(data.dlse.double())
        if not case.bias_grad:
            leaves.pop("bias", None)
        gradients = torch.autograd.grad(outputs, list(leaves.values()), upstream)
        results |= {f"d{name}": gradient for name, gradient in zip(leaves, gradients, strict=True)}
    steps = (q, k, v, dout, capped, bias, scores, probs, sink_probs, lse)
    results = {name: tensor.detach() for name, tensor in results.items()}
    return Solution(results, *(step.detach() for step in steps), dropout)


def default_slopes(heads):
    power = 2 ** int(math.log2(heads))
    slopes = [2 ** (-8 * (head + 1) / power) for head in range(power)]
    slopes += [2 ** (-4 * (2 * head + 1) / power) for head in range(heads - power)]
    return torch.tensor(slopes, dtype=torch.float32)


def largest(tensor, empty=-math.inf):
    """Along the last axis, which may have no elements."""
    return torch.nn.functional.pad(tensor, (0, 1), value=empty).amax(-1)


def _leaves(case, data):
    leaves = {
        "q": _cleared(data.q, data.real_q),
        "k": _cleared(data.k, data.real_kv),
        "v": _cleared(data.v, data.real_kv),
    }
    for name, tensor in (("bias", data.bias), ("sink", data.sink)):
        if tensor is not None:
            leaves[name] = tensor.to(torch.float64, copy=True)
    return {name: leaf.requires_grad_(case.train) for name, leaf in leaves.items()}


def _cleared(tensor, real):
    return tensor.double().masked_fill(~real[:, :, None, None], 0)


def _by_query_head(case, tensor):
    return tensor.transpose(1, 2).repeat_interleave(case.heads // tensor.shape[2], dim=1)


def _bias(case, data, given, distance):
    if case.has_bias_tensor:
        return given * case.bias_scale
    if case.bias_type == "alibi":
        slopes = default_slopes(case.heads) if data.slopes is None else data.slopes
        return -slopes.to(distance.device, torch.float64)[..., None, None] * distance.abs()
    return distance.new_zeros((), dtype=torch.float64)


def _distance(case, data):
    """How far each key lies to the right of each query's diagonal."""
    query = torch.arange(case.seq_q, device=data.q.device)
    key = torch.arange(case.seq_kv, device=data.q.device)
    distance = (key - query[:, None])[None, None]
    if "causal" in case.mask_type:
        bottom_right = "bottom_right" in case.mask_type
    else:
        bottom_right = case.bottom_right is not False
    if not bottom_right:
        return distance
    last_query = largest(torch.where(data.real_q, query, -1), empty=-1)
    last_key = largest(torch.where(data.real_kv, key, -1), empty=-1)
    return distance - (last_key - last_query)[:, None, None, None]


def _visible(case, data, distance):
    visible = data.real_q[:, None, :, None] & data.real_kv[:, None, None, :]
    left, right = case.window or (None, None)
    if "causal" in case.mask_type:
        right = 0
    if left is not None:
        visible = visible & (distance >= -left)
    if right is not None:
        visible = visible & (distance <= right)
    return visible if data.hidden is None else visible & ~data.hidden


def _softmax(case, scores, sink):
    """The keys' probabilities, the sink's and the log-sum-exp. A sink is one more score."""
    if sink is None:
        sink = scores.new_full((case.heads,), -math.inf if case.softmax_type == "vanilla" else 0)
    scores = torch.cat([scores, sink[:, None, None].expand(case.shape("bhq1"))], dim=-1)
    top = scores.detach().amax(-1, keepdim=True)
    is_empty = top == -math.inf
    weights = torch.exp(scores - top.masked_fill(is_empty, 0))
    total = weights.sum(-1, keepdim=True).masked_fill(is_empty, 1)
    probs = weights / total
    return probs[..., :-1], probs[..., -1:], top + total.log()
