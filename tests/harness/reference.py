"""Attention written straight from its definition. It shares no code with te_attn."""

import math

import torch


def reference(case, data, keep=None):
    """Every result of the case in float64, by name. `keep` is the dropout pattern."""
    return _results(case, data, keep, torch.float64, lambda tensor: tensor)


def naive(case, data, keep=None, variant=0):
    """The same, as an ordinary implementation in the inputs' precision would give it.

    Sums run in float32 and every intermediate matrix is rounded, in both passes. Each variant
    shifts the grid that it rounds to, as reordering the multiplications would.
    """
    stretch = 2 ** (variant * 0.382 % 1)

    def rounded(tensor):
        if case.dtype == "fp32":  # the sum behind each entry costs about 3 bits, by its order
            mantissa, exponent = torch.frexp(tensor * stretch)
            return torch.ldexp((mantissa * 2**21).round() / 2**21, exponent) / stretch
        return (tensor * stretch).to(case.torch_dtype).to(tensor.dtype) / stretch

    return _results(case, data, keep, torch.float32, rounded)


def default_slopes(heads):
    power = 2 ** int(math.log2(heads))
    slopes = [2 ** (-8 * (head + 1) / power) for head in range(power)]
    slopes += [2 ** (-4 * (2 * head + 1) / power) for head in range(heads - power)]
    return torch.tensor(slopes, dtype=torch.float32)


def _results(case, data, keep, precision, rounded):
    def cleared(tensor, real):
        return tensor.to(precision).masked_fill(~real[:, :, None, None], 0)

    leaves = {
        "q": cleared(data.q, data.real_q),
        "k": cleared(data.k, data.real_kv),
        "v": cleared(data.v, data.real_kv),
    }
    for name, tensor in (("bias", data.bias), ("sink", data.sink)):
        if tensor is not None:
            leaves[name] = tensor.to(precision, copy=True)
    for leaf in leaves.values():
        leaf.requires_grad_(case.train)

    scores = _scores(case, data, leaves, rounded)
    out, lse = _attend(case, scores, leaves, keep, rounded)
    lse = lse.masked_fill(~data.real_q[:, None], -math.inf)
    results = {"out": out}
    if case.lse:
        results["lse"] = lse
    if case.max_logit:
        results["max_logit"] = _largest(scores.detach().transpose(0, 1).flatten(1))
    if case.train:
        outputs, upstream = [out], [cleared(data.dout, data.real_q)]
        if case.lse:
            outputs.append(lse)
            upstream.append(data.dlse.to(precision))
        if not case.bias_grad:
            leaves.pop("bias", None)
        gradients = torch.autograd.grad(outputs, list(leaves.values()), upstream)
        for name, gradient in zip(leaves, gradients, strict=True):
            results[f"d{name}"] = rounded(gradient)
    return {name: tensor.detach() for name, tensor in results.items()}


def _scores(case, data, leaves, rounded):
    """[batch, heads, seq_q, seq_kv], with -inf where a key is not visible."""
    scale = case.head_qk**-0.5 if case.scale is None else case.scale
    keys = leaves["k"].repeat_interleave(case.heads // case.kv_heads, dim=2)
    scores = _Round.apply(torch.einsum("bqhd,bkhd->bhqk", leaves["q"], keys), rounded) * scale
    if case.softcap:
        scores = case.softcap * torch.tanh(scores / case.softcap)
    distance = _distance(case, data)
    if case.has_bias_tensor:
        scores = scores + leaves["bias"] * (scale if case.bias_type == "pre_scale_bias" else 1)
    if case.bias_type == "alibi":
        slopes = default_slopes(case.heads) if data.slopes is None else data.slopes
        scores = scores - slopes.to(scores)[..., None, None] * distance.abs()
    return scores.masked_fill(~_visible(case, data, distance), -math.inf)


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
    last_query = _largest(torch.where(data.real_q, query, -1), empty=-1)
    last_key = _largest(torch.where(data.real_kv, key, -1), empty=-1)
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


def _attend(case, scores, leaves, keep, rounded):
    """The output and log-sum-exp. A sink is one more score, with no value."""
    if case.softmax_type != "vanilla":
        sink = leaves.get("sink", scores.new_zeros(case.heads))
        scores = torch.cat([scores, sink[:, None, None].expand(case.shape("bhq1"))], dim=-1)
    largest = _largest(scores.detach())[..., None]
    is_empty = largest == -math.inf
    weights = torch.exp(scores - largest.masked_fill(is_empty, 0))
    total = weights.sum(-1, keepdim=True).masked_fill(is_empty, 1)
    weights = _Round.apply(weights[..., : case.seq_kv], rounded)
    if keep is not None:
        weights = weights * keep / (1 - case.dropout)
    values = leaves["v"].repeat_interleave(case.heads // case.kv_heads, dim=2)
    out = _Divide.apply(torch.einsum("bhqk,bkhd->bhqd", weights, values), total, rounded)
    return out.transpose(1, 2), (largest + total.log()).squeeze(-1)


def _largest(tensor, empty=-math.inf):
    return torch.nn.functional.pad(tensor, (0, 1), value=empty).amax(-1)


class _Round(torch.autograd.Function):
    """Rounds a matrix, and its gradient."""

    @staticmethod
    def forward(ctx, tensor, rounded):
        ctx.rounded = rounded
        return rounded(tensor)

    @staticmethod
    def backward(ctx, gradient):
        return ctx.rounded(gradient), None


class _Divide(torch.autograd.Function):
    """A rounded quotient, whose backward has only the rounded value to go by."""

    @staticmethod
    def forward(ctx, numerator, denominator, rounded):
        quotient = rounded(numerator / denominator)
        ctx.save_for_backward(quotient, denominator)
        return quotient

    @staticmethod
    def backward(ctx, gradient):
        quotient, denominator = ctx.saved_tensors
        gradient = gradient / denominator
        return gradient, -(gradient * quotient).sum(-1, keepdim=True), None
