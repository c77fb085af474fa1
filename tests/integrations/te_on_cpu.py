"""Runs Transformer Engine's released Python source with no GPU. It changes its process for good.

The compiled libraries are left out. torch's operations stand in for the projections and norms; the
layers around them, and the unfused attention, are Transformer Engine's own.
"""

import dataclasses
import enum
import os
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

ABSENT = (
    *("transformer_engine_torch", "onnx", "onnxscript", "pydantic", "einops"),
    *("triton", "triton.language", "triton.language.standard"),
)
DTYPES = (
    *("kByte", "kInt32", "kFloat32", "kFloat16", "kBFloat16"),
    *("kFloat8E4M3", "kFloat8E5M2", "kFloat8E8M0", "kFloat4E2M1", "kFloat8UE5M3"),
)
FUSED_BACKENDS = ("NVTE_No_Backend", "NVTE_F16_arbitrary_seqlen", "NVTE_FP8")


def _caller_is_te(depth):
    return sys._getframe(depth + 1).f_globals["__name__"].startswith("transformer_engine")


class CudaIsCpu(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), keywords=None):
        keywords = keywords or {}
        if isinstance(keywords.get("device"), int) or "cuda" in str(keywords.get("device")):
            keywords["device"] = "cpu"
        if getattr(function, "__self__", None) is torch.Tensor.is_cuda and _caller_is_te(1):
            return True
        return arguments[0] if function is torch.Tensor.cuda else function(*arguments, **keywords)


def load(folder):
    """Import the package that is unpacked in `folder`."""
    import torch._dynamo  # before the stand-ins, which it would take for the real libraries

    os.environ.update(NVTE_PROJECT_BUILDING="1", NVTE_TORCH_COMPILE="0")
    os.environ.update(NVTE_MASKED_SOFTMAX_FUSION="0", NVTE_BIAS_DROPOUT_FUSION="0")
    sys.modules.update({name: MagicMock(__version__="3.5.0") for name in ABSENT})
    sys.modules["pydantic.dataclasses"] = dataclasses
    compiled = sys.modules["transformer_engine_torch"]
    compiled.DType = enum.IntEnum("DType", DTYPES)
    compiled.NVTE_Fused_Attn_Backend = enum.IntEnum("Backend", FUSED_BACKENDS, start=-1)
    torch.cuda.is_available = lambda: _caller_is_te(1)
    torch.cuda.is_current_stream_capturing = lambda: False
    torch.cuda.current_device = lambda: 0
    torch.cuda.get_device_properties = lambda _: SimpleNamespace(major=9, minor=0)
    torch.cuda.nvtx = MagicMock()
    CudaIsCpu().__enter__()

    sys.path.insert(0, folder)
    # The package would import its front end at once, and so load the compiled library.
    sys.modules["transformer_engine.pytorch"] = sys.modules["transformer_engine.jax"] = None
    import transformer_engine.common

    transformer_engine.common.load_framework_extension = lambda _: None
    del sys.modules["transformer_engine.pytorch"]
    import transformer_engine.pytorch as te

    te.Linear.forward = _linear
    te.LayerNormLinear.forward = lambda self, x, **_: _linear(self, _norm(self, x))
    te.LayerNormMLP.forward = _mlp
    selection = te.attention.dot_product_attention.utils
    selection.get_attention_backend = lambda _: (False, None, False, None, True, [0, 0, 1])


def _norm(module, x):
    return functional.layer_norm(x, x.shape[-1:], module.layer_norm_weight, module.layer_norm_bias)


def _linear(module, x, **_):
    weights = [getattr(module, name) for name in module.weight_names]
    bias = torch.cat([getattr(module, name) for name in module.bias_names])
    out = functional.linear(x, torch.cat(weights))
    return (out, bias) if module.return_bias else out + bias


def _mlp(module, x, **_):
    hidden = functional.linear(_norm(module, x), module.fc1_weight, module.fc1_bias)
    out = functional.linear(functional.gelu(hidden), module.fc2_weight)
    return (out, module.fc2_bias) if module.return_bias else out + module.fc2_bias
