"""What `fp8=True` makes of q and k, in plain torch. A GPU test holds the kernels to it."""

import torch

BLOCK, PERIOD, SAMPLED_KEYS, LARGEST_LEVEL = 128, 8, 64, 127


def quantized_queries(q):
    """[batch, seq, heads, d]. Each row has its own scale."""
    wide = q.float()
    return _on_levels(wide, wide.abs().amax(-1, keepdim=True))


def quantized_keys(k):
    """Around the mean of a sample. In each block, every eighth key shares a scale."""
    rows = k.size(1)
    count = min(rows, SAMPLED_KEYS)
    centre = k[:, :: rows // count][:, :count].float().mean(1, keepdim=True)
    padded = torch.nn.functional.pad(k.float() - centre, (0, 0, 0, 0, 0, -rows % BLOCK))
    groups = padded.unflatten(1, (-1, BLOCK // PERIOD, PERIOD))
    rounded = _on_levels(groups, groups.abs().amax((2, 5), keepdim=True))
    return rounded.flatten(1, 3)[:, :rows] + centre


def _on_levels(values, largest):
    scale = largest / LARGEST_LEVEL
    return (values / scale).round().nan_to_num() * scale
