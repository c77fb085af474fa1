"""Call te_attn as torch's SDPA and as flash-attn, and compare each result with torch's own."""

import torch
from torch import Tensor

from te_attn.integrations.flash_attn import (
    flash_attn_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
)
from te_attn.integrations.sdpa import scaled_dot_product_attention


def compare(name: str, actual: Tensor, expected: Tensor) -> None:
    torch.testing.assert_close(actual, expected, atol=4e-3, rtol=0)
    print(f"{name} matches torch")


def main() -> None:
    device, dtype = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
    q, k, v = torch.randn(3, 2, 100, 8, 64, device=device, dtype=dtype)  # [batch, seq, heads, d]

    heads_first = [tensor.transpose(1, 2) for tensor in (q, k, v)]
    expected = torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=True)
    out = scaled_dot_product_attention(*heads_first, is_causal=True)
    compare("scaled_dot_product_attention", out, expected)

    expected = expected.transpose(1, 2)
    compare("flash_attn_func", flash_attn_func(q, k, v, causal=True), expected)

    # The first 30 tokens of one sequence and all 100 of the other, back to back.
    def pack(tensor: Tensor) -> Tensor:
        return torch.cat([tensor[0, :30], tensor[1]])

    bounds = torch.tensor([0, 30, 130], dtype=torch.int32, device=device)
    out = flash_attn_varlen_func(pack(q), pack(k), pack(v), bounds, bounds, 100, 100, causal=True)
    compare("flash_attn_varlen_func", out, pack(expected))

    # A prompt of 99 tokens, and then one more.
    k_cache, v_cache = q.new_zeros(2, 2, 128, 8, 64)
    for begin, end in ((0, 99), (99, 100)):
        new_q, new_k, new_v = (tensor[:, begin:end] for tensor in (q, k, v))
        out = flash_attn_with_kvcache(
            new_q, k_cache, v_cache, new_k, new_v, cache_seqlens=begin, causal=True
        )
    compare("flash_attn_with_kvcache", out, expected[:, 99:])


if __name__ == "__main__":
    main()
