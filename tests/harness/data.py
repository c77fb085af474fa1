"""The values of a case, in one dense form whatever its layout."""

from dataclasses import dataclass

import torch
from torch import Tensor

# The standard deviation of the scores, at the default scale.
DEVIATIONS = {"peaked": 8, "large": 300}
# Trained models' keys share a part that is about this much larger than their spread.
COMMON_PART = 16


@dataclass
class Data:
    q: Tensor  # [batch, seq, heads, d], as are k, v and dout
    k: Tensor
    v: Tensor
    dout: Tensor
    real_q: Tensor  # bool [batch, seq]
    real_kv: Tensor
    dlse: Tensor | None = None  # [batch, heads, seq_q]
    bias: Tensor | None = None
    hidden: Tensor | None = None  # the arbitrary mask
    slopes: Tensor | None = None
    sink: Tensor | None = None


def make_data(case, device):
    generator = torch.Generator(device).manual_seed(case.seed)
    host_generator = torch.Generator().manual_seed(case.seed)
    wide = torch.promote_types(case.torch_dtype, torch.float32)

    def normal(*shape, dtype=case.torch_dtype):
        return torch.randn(shape, generator=generator, device=device, dtype=dtype)

    def real_rows(rows, lengths):
        return _real_rows(case, rows, lengths, host_generator).to(device)

    data = Data(
        q=normal(case.batch, case.seq_q, case.heads, case.head_qk),
        k=normal(case.batch, case.seq_kv, case.kv_heads, case.head_qk),
        v=normal(case.batch, case.seq_kv, case.kv_heads, case.head_v),
        dout=normal(case.batch, case.seq_q, case.heads, case.head_v),
        real_q=real_rows(case.seq_q, case.lengths_q),
        real_kv=real_rows(case.seq_kv, case.lengths_kv),
    )
    if (case.seq_q, case.lengths_q) == (case.seq_kv, case.lengths_kv):
        data.real_kv = data.real_q
    if case.lse:
        data.dlse = normal(*case.shape("bhq"), dtype=wide)
    if case.has_bias_tensor:
        dtype = wide if case.bias_fp32 else case.torch_dtype
        data.bias = normal(*case.shape(case.bias_axes), dtype=dtype)
    if case.mask_type == "arbitrary":
        data.hidden = _arbitrary_mask(case, generator, device)
    if case.slope_axes:
        data.slopes = normal(*case.shape(case.slope_axes), dtype=torch.float32).abs() / 4
    if case.softmax_type == "learnable":
        data.sink = 2 + 2 * normal(case.heads, dtype=wide)
    if case.values == "common_key":
        data.k += COMMON_PART * normal(case.batch, 1, case.kv_heads, case.head_qk)
    elif case.values != "normal":
        data.q *= DEVIATIONS[case.values] ** 0.5
        data.k *= DEVIATIONS[case.values] ** 0.5
    if case.values_in_keys:
        data.v = data.k[..., : case.head_v]
    return data


def _real_rows(case, rows, lengths, generator):
    if not case.is_padded:
        return torch.ones(case.batch, rows, dtype=torch.bool)
    rank = torch.arange(rows).expand(case.batch, rows)
    lengths = torch.tensor(lengths, dtype=torch.int64)[:, None]
    if case.padding == "left":
        rank = rank.flip(1)
    elif case.padding == "both":
        rank = (rank - (rows - lengths) // 2) % max(rows, 1)
    elif case.padding == "holes":
        rank = torch.rand(case.batch, rows, generator=generator).argsort(1)
    return rank < lengths


def _arbitrary_mask(case, generator, device):
    batch, heads, rows, columns = case.shape(case.mask_axes)

    def uniform(*shape):
        return torch.rand(batch, heads, *shape, generator=generator, device=device)

    noise = uniform(rows, columns) < 0.5
    if case.mask_pattern == "random":
        return noise | (uniform(rows, 1) < 0.05)
    # Blocks are hidden, visible or mixed; the ragged ones line up with no kernel's tiles.
    block = 128 if case.mask_pattern == "blocks" else 150
    kind = uniform(rows // block + 1, columns // block + 1)
    kind = kind.repeat_interleave(block, 2).repeat_interleave(block, 3)[..., :rows, :columns]
    return (kind < 0.45) | (noise & (kind > 0.85))
