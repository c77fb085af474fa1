"""Decode two sequences with a paged cache, and compare with one forward over all their tokens.

On a GPU the one-token step is captured once as a CUDA graph and replayed.
"""

from collections.abc import Callable

import torch
from torch import Tensor

import te_attn

HEADS, KV_HEADS, HEAD_SIZE = 8, 2, 64
PROMPTS = {"first": 20, "second": 7}  # lengths
STEPS = 12


def captured(step: Callable[[Tensor], Tensor], example: Tensor) -> Callable[[Tensor], Tensor]:
    """`step` as a CUDA graph. Running a step twice is harmless: it writes the same cache rows."""
    static_input, graph = example.clone(), torch.cuda.CUDAGraph()
    step(static_input)  # warm up
    with torch.cuda.graph(graph):
        static_output = step(static_input)

    def replay(tokens: Tensor) -> Tensor:
        static_input.copy_(tokens)
        graph.replay()
        return static_output

    return replay


@torch.no_grad()
def main() -> None:
    device, dtype = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
    attention = te_attn.DotProductAttention(HEADS, HEAD_SIZE, KV_HEADS, qkv_format="bshd")
    cache = te_attn.InferenceParams(2, 64, KV_HEADS, HEAD_SIZE, dtype, is_paged=True, page_size=16)

    def step(tokens: Tensor) -> Tensor:
        return attention(*tokens.split([HEADS, KV_HEADS, KV_HEADS], 2), inference_params=cache)

    # Stands for a model's projections of every token.
    longest = max(PROMPTS.values())
    qkv = torch.randn(2, longest + STEPS, HEADS + 2 * KV_HEADS, HEAD_SIZE).to(device, dtype)
    full = attention(*qkv.split([HEADS, KV_HEADS, KV_HEADS], 2))

    cache.pre_step(PROMPTS)
    step(qkv[:, :longest])  # the shorter prompt is padded on the right

    decode, rows = step, torch.arange(2, device=device)
    for index in range(STEPS):
        cache.pre_step(dict.fromkeys(PROMPTS, 1))
        positions = cache.get_seqlens_pre_step()
        tokens = qkv[rows, positions].unsqueeze(1)
        if index == 0 and device == "cuda":
            decode = captured(step, tokens)
        torch.testing.assert_close(decode(tokens)[:, 0], full[rows, positions], atol=4e-3, rtol=0)

    print(attention.last_selection)
    print(f"Decoding up to {dict(cache.sequences)} tokens matches the full forward.")


if __name__ == "__main__":
    main()
