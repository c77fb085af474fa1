"""Run torch's own `TransformerEncoder` on te_attn, with no change to the model."""

import torch
from torch import nn

from te_attn.integrations import sdpa


def main() -> None:
    device, dtype = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
    layer = nn.TransformerEncoderLayer(256, 4, batch_first=True, device=device, dtype=dtype)
    model = nn.TransformerEncoder(layer, num_layers=2).eval()  # or one from timm or diffusers
    tokens = torch.randn(2, 100, 256, device=device, dtype=dtype)

    expected = model(tokens)
    with sdpa.patch():  # or a bare sdpa.patch(), for the rest of the process
        out = model(tokens)

    torch.testing.assert_close(out, expected, atol=2e-2, rtol=0)
    print("the patched model matches torch")


if __name__ == "__main__":
    main()
