"""Attention over DTensors that are sharded by head. Run: torchrun --nproc-per-node 2 dtensor.py"""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import te_attn


def attend(device: str) -> None:
    mesh = init_device_mesh(device, (2,))
    torch.manual_seed(0)
    dtype = torch.float16 if device == "cuda" else torch.float32
    whole = torch.randn(3, 2, 100, 8, 64, device=device, dtype=dtype)  # [batch, seq, heads, d]
    q, k, v = (distribute_tensor(tensor, mesh, [Shard(2)]) for tensor in whole)

    out = te_attn.attention(q, k, v, qkv_format="bshd")  # each rank computes 4 heads

    expected = te_attn.attention(*whole, qkv_format="bshd")
    torch.testing.assert_close(out.full_tensor(), expected, atol=4e-3, rtol=0)
    print(f"rank {dist.get_rank()} holds {list(out.to_local().shape)} of {list(out.shape)}")


if __name__ == "__main__":
    attend("cuda" if torch.cuda.device_count() >= 2 else "cpu")
    dist.destroy_process_group()
