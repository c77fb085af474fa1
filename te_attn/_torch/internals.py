"""Every private name of torch that te_attn uses, so that a new release has one file to check."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import unset_fake_temporarily as without_fake_tensors
from torch.autograd import forward_ad
from torch.utils._pytree import tree_map_only

__all__ = ["tree_map_only", "without_fake_tensors"]

T = TypeVar("T")

# The allocators of torch.compile's generated code, which skip the dispatcher. They take a size,
# strides and a dtype, and use the current device.
_guards: Any = torch._C._dynamo.guards
ALLOCATORS = {"cpu": _guards._empty_strided_cpu, "cuda": _guards._empty_strided_cuda}

# A torch for the CPU alone has neither.
current_gpu: Any = getattr(torch._C, "_cuda_getDevice", None)
raw_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)  # of a GPU's index

has_storage = torch._C._has_storage
is_lazy_zero = Tensor._is_zerotensor
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
is_under_torch_func = torch._C._are_functorch_transforms_active
count_dispatch_modes = torch._C._len_torch_dispatch_stack
graph_task = torch._C._current_graph_task_id  # -1 outside a backward pass
is_deterministic = torch._C._get_deterministic_algorithms
is_jit_tracing = torch._C._is_tracing
without_subclass_overrides = torch._C.DisableTorchFunctionSubclass
assert_on_device = torch._assert_async  # without waiting for a GPU
keep_gpu_busy = torch.cuda._sleep  # for a number of cycles
never_compiled = torch._disable_dynamo  # torch.compiler.disable, without importing the compiler

torch_sdpa = torch._C._nn.scaled_dot_product_attention  # whatever has taken its public name

# For the benchmark's model and peers.
add_to_each = torch._foreach_add_
flash_attention_2 = torch.ops.aten._flash_attention_forward


def with_compiler_settings(settings: dict[str, Any]) -> Any:
    return torch._dynamo.config.patch(settings)


def indexing_as_in_flex_attention() -> Any:
    """Lets `vmap` index a tensor by a mapped number, which torch 2.9 otherwise refuses."""
    from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex

    return TransformGetItemToIndex()


def constant_when_compiled(function: T) -> T:
    """`torch.compiler.assume_constant_result`, without the second that it spends on imports."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def script_as(function: Callable[..., Any], op: str) -> None:
    """Have TorchScript compile a call of `function` as a call of `op`."""
    if hasattr(torch.jit, "script"):  # torch 2.16 has none
        torch.jit._builtins._register_builtin(function, op)


def is_exporting() -> bool:
    # torch 2.9 traces is_exporting() as always true, and 2.16 no longer has the flag behind it.
    flag = getattr(torch.compiler, "_is_exporting_flag", None)
    return torch.compiler.is_exporting() if flag is None else flag


@contextmanager
def as_outside_an_op() -> Iterator[None]:
    """An op's implementation may run with autograd and vmap switched off in the dispatcher."""
    with ExitStack() as stack:
        for name, key in torch._C.DispatchKey.__members__.items():
            if name in ("AutogradFunctionality", "ADInplaceOrView") or "FuncTorch" in name:
                stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        yield


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def in_backward() -> bool:
    """Whether a backward pass is running, so that a forward is a checkpoint's rerun."""
    return graph_task() != -1


def value_for_backward(variable: ContextVar[T]) -> T | None:
    """On autograd's own threads, recent torch offers the context that called backward()."""
    if not torch._C._is_key_in_tls("context"):
        return None
    return torch._C._get_obj_in_tls("context").get(variable)


def ragged_axis(jagged: Any) -> int:
    return jagged._ragged_idx


def known_length_bounds(jagged: Any) -> tuple[int | None, int | None]:
    """The shortest and the longest sequence, where they can be had without reading the offsets."""
    return jagged._maybe_min_seqlen, jagged._maybe_max_seqlen


def count_changes(tensor: Tensor) -> int:
    """How often it has been changed in place."""
    return tensor._version


def bare_apply(function: Any) -> Callable[..., Any]:
    """`apply` of an autograd.Function, without the time that it spends on torch.func."""
    return super(torch.autograd.Function, function).apply
