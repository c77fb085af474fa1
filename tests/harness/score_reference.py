"""Attention with a score function in float64, by calling the function itself on whole tensors."""

import math

import torch


def positions(batch, heads, seq_q, seq_kv, device):
    ranges = [torch.arange(size, device=device) for size in (batch, heads, seq_q, seq_kv)]
    return [each.view(-1, *[1] * (3 - axis)) for axis, each in enumerate(ranges)]


def attention(q, k, v, score_fn, visible=None, softcap=0, bias=0, sink=None):
    """Of bshd tensors: the output, the modified scores and the probabilities."""
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / math.sqrt(q.shape[3])
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    modified = score_fn(scores, *positions(*scores.shape, q.device)) + 0 * scores
    masked = modified + bias if visible is None else (modified + bias).where(visible, -math.inf)
    extra = scores.new_full((1,), -1e300) if sink is None else sink[:, None, None]
    probs = torch.cat([masked, extra.expand(*scores.shape[:3], 1)], 3).softmax(3)[..., :-1]
    return torch.einsum("bhqk,bkhd->bqhd", probs, v).flatten(2), modified, probs


def assert_matches(attend, make_score_fn, qkv, captured=(), **reference):
    """`attend(q, k, v, score_fn)` and its gradients, against `make_score_fn(*captured)` here.

    A gradient may be off by a few roundings of itself, and of the terms that are summed into it.
    """
    given = [x.detach().requires_grad_(x.requires_grad) for x in (*qkv, *captured)]
    wide = [x.detach().double() if x.is_floating_point() else x for x in given]
    wide = [x.requires_grad_(like.requires_grad) for x, like in zip(wide, given, strict=True)]
    out = attend(*given[:3], make_score_fn(*given[3:]))
    expected, modified, probs = attention(*wide[:3], make_score_fn(*wide[3:]), **reference)
    generator = torch.Generator(out.device).manual_seed(0)
    dout = torch.randn(out.shape, generator=generator, device=out.device).to(out.dtype)
    places = [place for place, x in enumerate(given) if x.requires_grad]

    def gradients(result, inputs, upstream):
        leaves = [inputs[place] for place in places]
        options = {"retain_graph": result is not out, "materialize_grads": True}
        return torch.autograd.grad(result, leaves, upstream, **options) if leaves else ()

    size = probs.detach() * math.sqrt(qkv[2].shape[3]) * wide[2].detach().square().mean().sqrt()
    draws = []
    for shape in 3 * [size.shape, (*size.shape[:3], 1)]:  # errors of one score, and of a whole row
        noise = size * torch.randn(shape, generator=generator, device=out.device)
        draws.append([each.norm().item() for each in gradients(modified, wide, noise)])
    spreads = [0, *torch.tensor(draws).square().mean(0).sqrt().tolist()]

    typical_score = (probs * modified.nan_to_num(0, 0, 0).abs()).sum(3).mean().item()
    rounding = torch.finfo(out.dtype).eps + 8 * min(torch.finfo(out.dtype).eps, 2**-23) * (
        1 + typical_score
    )
    found = zip(
        ["out", *(f"the gradient of input {place}" for place in places)],
        [out, *gradients(out, given, dout)],
        [expected, *gradients(expected, wide, dout.double())],
        spreads,
        strict=True,
    )
    for name, actual, exact, spread in found:
        error, norm = (actual.double() - exact).norm().item(), exact.norm().item()
        bound = max(rounding, torch.finfo(actual.dtype).eps) * (norm + 2 * spread)
        assert error <= bound, f"{name} is off by {error:.3g} of {norm:.3g}; at most {bound:.3g}"
