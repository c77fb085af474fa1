"""Call te_attn as FlashAttention-3, on a batch that flash-attn's helpers take the padding from."""

import torch

from te_attn.integrations.flash_attn import pad_input, unpad_input
from te_attn.integrations.flash_attn_3 import flash_attn_func, flash_attn_varlen_func


def main() -> None:
    device, dtype = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
    qkv = torch.randn(2, 100, 3, 8, 64, device=device, dtype=dtype)  # [batch, seq, 3, heads, d]
    heads_first = qkv.permute(2, 0, 3, 1, 4)
    expected = torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=True)
    expected = expected.transpose(1, 2)

    out = flash_attn_func(*qkv.unbind(2), 0.125, True)  # the scale, then causal
    torch.testing.assert_close(out, expected, atol=4e-3, rtol=0)
    print("flash_attn_func matches torch")

    real = torch.arange(100, device=device) < torch.tensor([[30], [100]], device=device)
    tokens, indices, bounds, longest, _ = unpad_input(qkv, real)
    out = flash_attn_varlen_func(*tokens.unbind(1), bounds, bounds, longest, longest, causal=True)
    out = pad_input(out, indices, batch=2, seqlen=100)
    torch.testing.assert_close(out[real], expected[real], atol=4e-3, rtol=0)
    print("flash_attn_varlen_func matches torch")


if __name__ == "__main__":
    main()
