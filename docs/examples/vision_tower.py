"""Run a small Qwen2.5-VL vision tower with random weights, and compare it with SDPA."""

import torch
from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl as qwen

from te_attn.integrations.transformers import register


@torch.no_grad()
def main() -> None:
    device, dtype = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
    config = qwen.Qwen2_5_VLVisionConfig(
        depth=2, hidden_size=128, num_heads=2, intermediate_size=256, out_hidden_size=128
    )
    tower = qwen.Qwen2_5_VisionTransformerPretrainedModel(config).to(device, dtype).eval()
    grids = torch.tensor([[1, 16, 24], [1, 8, 8]], device=device)  # two images, in patches
    patches = torch.randn(16 * 24 + 8 * 8, 3 * 2 * 14 * 14, device=device, dtype=dtype)
    expected = tower(patches, grids).pooler_output  # seven calls of SDPA in each layer

    register()
    tower.set_attn_implementation("te_attn")
    features = tower(patches, grids).pooler_output  # one call in each layer
    torch.testing.assert_close(features, expected, atol=4e-3, rtol=0)
    print("the tower matches sdpa")


if __name__ == "__main__":
    main()
