"""Adds a backend for plain float32 attention over short sequences, and shows it being chosen."""

import torch

import te_attn
from te_attn.backends import Backend


def is_float32(problem, device):
    return None if problem.dtype == "float32" else f"it takes float32, not {problem.dtype}"


def is_short(problem, device):
    return None if problem.seq_kv <= 128 else f"it takes up to 128 keys, not {problem.seq_kv}"


class EinsumBackend(Backend):
    name = "einsum"
    features = frozenset({"gradient", "lse", "unequal_head_sizes"})  # any other is refused
    rules = (is_float32, is_short)

    def forward(self, problem, inputs, outputs):
        scores = problem.scale * torch.einsum("bqhd,bkhd->bhqk", inputs.q, inputs.k)
        outputs.lse.copy_(scores.logsumexp(-1))
        outputs.out.copy_(torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), inputs.v))

    def backward(self, problem, inputs, outputs, dout, dlse, gradients):
        scores = problem.scale * torch.einsum("bqhd,bkhd->bhqk", inputs.q, inputs.k)
        probs = (scores - outputs.lse[..., None]).exp()
        delta = torch.einsum("bqhd,bqhd->bhq", dout, outputs.out) - (0 if dlse is None else dlse)
        dprobs = torch.einsum("bqhd,bkhd->bhqk", dout, inputs.v)
        dscores = problem.scale * probs * (dprobs - delta[..., None])
        gradients.dq.copy_(torch.einsum("bhqk,bkhd->bqhd", dscores, inputs.k))
        gradients.dk.copy_(torch.einsum("bhqk,bqhd->bkhd", dscores, inputs.q))
        gradients.dv.copy_(torch.einsum("bhqk,bqhd->bkhd", probs, dout))


if __name__ == "__main__":
    te_attn.backends.register(EinsumBackend())
    attention = te_attn.DotProductAttention(4, 16, qkv_format="bshd", attn_mask_type="no_mask")
    for length in (64, 256):
        attention(*torch.randn(3, 2, length, 4, 16))
        print(f"{length} tokens\n{attention.last_selection}\n")
