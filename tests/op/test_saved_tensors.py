"""A backward refuses saved tensors whose memory is no longer what the forward read."""

import contextlib

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import te_attn
from harness import targets

CHANGES = {
    "dtype": lambda x: setattr(x, "data", x.data.to(torch.float16)),
    "shape": lambda x: setattr(x, "data", x.data[:1].clone()),
    "freed": lambda x: x.untyped_storage().resize_(0),
    "shrunk": lambda x: x.untyped_storage().resize_(4),
}


def attend(device):
    def leaf(*shape, dtype=torch.bfloat16):
        """With a storage offset, so that its address is not null once it is freed."""
        return torch.randn(2, *shape, dtype=dtype, device=device)[1].requires_grad_()

    tensors = {name: leaf(16, 2, 2, 64) for name in "qkv"}
    tensors["bias"] = leaf(2, 2, 16, 16, dtype=torch.float32)
    out = te_attn.attention(
        *(tensors[name] for name in "qkv"),
        core_attention_bias_type="post_scale_bias",
        core_attention_bias=tensors["bias"],
    )
    return out.sum(), tensors | {"out": out}


@targets.on(targets.BACKENDS)
@pytest.mark.parametrize("through_op", [False, True], ids=["eager", "op"])
@pytest.mark.parametrize("change", CHANGES)
def test_replaced_data_is_an_error(target, change, through_op):
    watcher = FlopCounterMode(display=False) if through_op else contextlib.nullcontext()
    with target.active():
        for name in ("q", "v", "bias", "out") if change in ("freed", "shrunk") else ("k", "bias"):
            with watcher:
                attend(target.device)[0].backward()
                loss, tensors = attend(target.device)
            CHANGES[change](tensors[name])
            with pytest.raises(RuntimeError, match=f"attention's (saved )?{name} "):
                loss.backward()


@targets.on(targets.BACKENDS)
def test_data_that_is_freed_and_restored_is_accepted(target):
    """As FSDP does to a parameter."""
    with target.active():
        loss, tensors = attend(target.device)
        (expected,) = torch.autograd.grad(loss, tensors["q"], retain_graph=True)
        storage = tensors["bias"].untyped_storage()
        kept = storage.clone()
        storage.resize_(0)
        storage.resize_(kept.nbytes())
        storage.copy_(kept)
        torch.testing.assert_close(torch.autograd.grad(loss, tensors["q"])[0], expected)
