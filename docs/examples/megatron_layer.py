"""Train one Megatron-Core attention layer with te_attn as its core. Needs megatron-core."""

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.spec_utils import build_module

from te_attn.integrations.megatron import CoreAttention


def main() -> None:
    on_gpu = torch.cuda.is_available()
    device, dtype = ("cuda", torch.bfloat16) if on_gpu else ("cpu", torch.float32)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    parallel_state.initialize_model_parallel()
    config = TransformerConfig(
        num_layers=1,
        hidden_size=256,
        num_attention_heads=4,
        num_query_groups=2,
        attention_dropout=0.0,
        params_dtype=dtype,
        use_cpu_initialization=True,
    )

    spec = get_gpt_layer_local_spec()
    spec.submodules.self_attention.submodules.core_attention = CoreAttention
    layer = build_module(spec.submodules.self_attention, config=config, layer_number=1).to(device)

    hidden = torch.randn(32, 2, 256, device=device, dtype=dtype)  # [seq, batch, hidden]
    optimizer = torch.optim.Adam(layer.parameters(), lr=3e-3)
    for step in range(21):
        out, bias = layer(hidden, attention_mask=None)
        loss = (out + bias - hidden).float().square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 10 == 0:
            print(f"step {step}: loss {loss.item():.3f}")
    print(layer.core_attention.last_selection)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
