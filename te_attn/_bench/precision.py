"""Each backend's and each peer's errors against float64, head by head, on captured activations."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import te_attn
from te_attn._bench.capture import Layer
from te_attn._bench.entry import UnsupportedError

RESULTS = ("out", "dq", "dk", "dv")

# Causal attention of q, k and v with a scale. Tensors are [batch, heads, tokens, d].
Attend = Callable[[Tensor, Tensor, Tensor, float], Tensor]


def contestants(device: torch.device) -> dict[str, Attend]:
    own: dict[str, Attend] = {
        "flash, precise": partial(ours, backend="flash", precise=True),
        "flash": partial(ours, backend="flash", precise=False),
        "unfused, precise": partial(ours, backend="unfused", precise=True),
        "unfused": partial(ours, backend="unfused", precise=False),
    }
    if device.type != "cuda":
        return own | {"torch's SDPA": _sdpa}
    return own | {
        "fused": partial(ours, backend="fused", precise=False),
        "torch's FA2": partial(_gpu_peer, SDPBackend.FLASH_ATTENTION),
        "torch's cuDNN": partial(_gpu_peer, SDPBackend.CUDNN_ATTENTION),
    }


def ours(q: Tensor, k: Tensor, v: Tensor, scale: float, backend: str, precise: bool) -> Tensor:
    q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
    try:
        out = te_attn.attention(
            q, k, v, qkv_format="bshd", softmax_scale=scale, backend=backend, precise=precise
        )
    except te_attn.NoBackendError as error:
        raise UnsupportedError("; ".join(error.refusals[backend])) from error
    return out.unflatten(2, (q.size(2), -1)).transpose(1, 2)


def exact_results(layers: Iterable[Layer], device: torch.device) -> list[list[Tensor]]:
    return [_results(_sdpa, layer, device, torch.float64) for layer in layers]


def head_errors(
    attend: Attend, layers: Sequence[Layer], exact: Sequence[Sequence[Tensor]]
) -> dict[str, Tensor]:
    """For each result, the norm of each head's error over the norm of its exact value."""
    errors: dict[str, list[Tensor]] = {name: [] for name in RESULTS}
    for layer, expected in zip(layers, exact, strict=True):
        found = _results(attend, layer, expected[0].device, layer.q.dtype)
        for name, actual, right in zip(RESULTS, found, expected, strict=True):
            error, size = (x[0].flatten(1).norm(dim=1) for x in (actual - right, right))
            errors[name].append(torch.where(error == 0, 0, error / size))
    return {name: torch.cat(by_layer).cpu() for name, by_layer in errors.items()}


def _results(
    attend: Attend, layer: Layer, device: torch.device, dtype: torch.dtype
) -> list[Tensor]:
    q, k, v = (tensor.to(device, dtype).detach().requires_grad_() for tensor in layer[:3])
    out = attend(q, k, v, layer.scale)
    return [out.detach(), *torch.autograd.grad(out, (q, k, v), layer.dout.to(out))]


def _sdpa(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    grouped = q.size(1) != k.size(1)
    return scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=grouped)


def _gpu_peer(kernel: SDPBackend, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    cuda = torch.backends.cuda
    is_flash = kernel == SDPBackend.FLASH_ATTENTION
    accepts = cuda.can_use_flash_attention if is_flash else cuda.can_use_cudnn_attention
    with sdpa_kernel(kernel):
        if not accepts(cuda.SDPAParams(q, k, v, None, 0.0, True, q.size(1) != k.size(1))):
            raise UnsupportedError("torch has no such kernel for this call")
        return _sdpa(q, k, v, scale)
