"""Train a Transformer Engine `TransformerLayer` with te_attn inside it."""

import torch
import transformer_engine.pytorch as te

from te_attn.integrations.transformer_engine import replace_attention


def main() -> None:
    layer = te.TransformerLayer(256, 1024, 4, hidden_dropout=0.0, attention_dropout=0.0)
    hidden = torch.randn(64, 2, 256, device="cuda")  # [seq, batch, width]
    with torch.autocast("cuda", torch.bfloat16):
        expected = layer(hidden)
        replace_attention(layer)
        out = layer(hidden)
    out.square().mean().backward()

    torch.testing.assert_close(out, expected, atol=2e-2, rtol=2e-2)
    print(f"{layer.self_attention.core_attention.last_selection.backend} matches TE")


if __name__ == "__main__":
    main()
