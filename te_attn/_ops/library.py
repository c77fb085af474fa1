"""The op as torch.library knows it: for compile, export, meta tensors and dispatch modes.

It selects when it runs, not when it is traced, and the shapes and strides of its results are the
same on every backend. The forward returns its choice, as a tensor on the CPU, for the backward.
Inductor cannot put an op with CPU tensors in a CUDA graph, so `inference` is the same op without.
"""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from te_attn._backends import BACKENDS
from te_attn._backends.base import Inputs
from te_attn._backends.unfused.passes import kept_scores
from te_attn._ops import layout, repeat
from te_attn._ops.describe import describe_problem
from te_attn._ops.execute import backward_backend
from te_attn._ops.higher_order import differentiate_backward
from te_attn._ops.saved import check_saved, check_storage, describe_saved
from te_attn._ops.supplies import with_own_slopes
from te_attn._options import Options
from te_attn._selection import choose, current_settings
from te_attn._selection.record import find_record

_SCHEMA_TYPES = {
    "str": "str",
    "str | None": "str?",
    "bool": "bool",
    "int": "int",
    "int | None": "SymInt?",
    "float": "float",
    "float | None": "float?",
    "tuple[int, int]": "int[]",
}
_TENSOR_COUNT = len(layout.FLAT_NAMES)
_CALL_LENGTH = _TENSOR_COUNT + len(Options._fields)
_CALL = ", ".join(
    [f"Tensor? {name}" for name in layout.FLAT_NAMES]
    + [
        f"{_SCHEMA_TYPES[kind.__forward_arg__]} {name}"
        for name, kind in Options.__annotations__.items()
    ]
)

_FORWARD = (
    f"({_CALL}, bool needs_grad, bool needs_bias_grad, Tensor? record)"
    " -> (Tensor out, Tensor lse, Tensor lse_residual, Tensor row_max, Tensor choice)"
)
_USES_CPU = (torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe)

_library = torch.library.Library("te_attn", "DEF")
_library.define(f"attention{_FORWARD}", tags=_USES_CPU)
_library.define(f"inference{_FORWARD}", tags=(torch.Tag.pt2_compliant_tag,))
_library.define(
    f"attention_backward({_CALL}, bool needs_bias_grad, Tensor out, Tensor lse,"
    " Tensor lse_residual, Tensor choice, Tensor dout, Tensor? dlse)"
    " -> (Tensor dq, Tensor dk, Tensor dv, Tensor dbias, Tensor dsink)",
    tags=_USES_CPU,
)


def _read_options(arguments: Sequence[Any]) -> Options:
    options = Options._make(arguments[_TENSOR_COUNT:_CALL_LENGTH])
    left, right = options.window
    return options._replace(window=(left, right))


def _read_call(arguments: Sequence[Any]) -> tuple[Inputs, Options]:
    return layout.unflatten(arguments), _read_options(arguments)


def _with_slopes(arguments: Sequence[Any], options: Options) -> tuple[Any, ...]:
    stored = layout.unflatten(arguments)
    if options.bias_type == "alibi":
        slopes = with_own_slopes(layout.canonical(stored, options), options).slopes
        stored = stored._replace(slopes=slopes)
    return layout.flatten(stored)


def _or_empty(tensors: Sequence[Tensor | None], like: Tensor) -> tuple[Tensor, ...]:
    """An op cannot return None."""
    return tuple(like.new_empty(0) if tensor is None else tensor for tensor in tensors)


def as_choice(backend: str) -> Tensor:
    """A backend's name as a tensor, which a graph can save for its backward."""
    return torch.full((1,), zlib.crc32(backend.encode()), device="cpu")


def _chosen(choice: Tensor) -> str:
    """Empty after `inference`, which leaves the choice to the backward."""
    if not choice.numel():
        return ""
    code = int(choice)
    return next(name for name in BACKENDS if zlib.crc32(name.encode()) == code)


def _forward(names_choice: bool, *arguments: Any) -> tuple[Tensor, ...]:
    options = _read_options(arguments)
    needs_grad, needs_bias_grad, key = arguments[_CALL_LENGTH:]
    tensors = _with_slopes(arguments, options)
    results, (selection, _) = repeat.forward(tensors, options, needs_grad, needs_bias_grad)
    if record := find_record(key):
        record.latest = selection
    choice = as_choice(selection.backend) if names_choice else None
    return _or_empty((*results, choice), results[1])


def _fake_forward(names_choice: bool, *arguments: Any) -> tuple[Tensor, ...]:
    stored, options = _read_call(arguments)
    inputs, needs_grad = layout.canonical(stored, options), arguments[_CALL_LENGTH]
    merged, outputs = layout.allocate_outputs(inputs, options, needs_grad)
    place = "meta" if merged.device.type == "meta" else "cpu"
    choice = torch.empty(1, dtype=torch.int64, device=place) if names_choice else None
    return _or_empty((merged, *outputs[1:], choice), outputs.lse)


def _backward(*arguments: Any) -> tuple[Tensor, ...]:
    stored, options = _read_call(arguments)
    needs_bias_grad, merged, lse, residual, choice, dout, dlse = arguments[_CALL_LENGTH:]
    check_storage((*arguments[:_TENSOR_COUNT], merged, lse))
    problem = describe_problem(layout.canonical(stored, options), options, True, needs_bias_grad)
    if backend := _chosen(choice):
        backend = backward_backend(backend, problem, merged.device)
    else:
        backend = choose(problem, merged.device, current_settings(options.backend)).backend
    results = merged, lse, residual if residual.numel() else None, None
    dlse = None if dlse is None else dlse.contiguous()
    given = *_with_slopes(arguments, options), *results, dout, dlse
    whole = repeat.backward(backend, problem, options, given)
    return _or_empty(whole, lse)


def _fake_backward(*arguments: Any) -> tuple[Tensor, ...]:
    stored, options = _read_call(arguments)
    needs_bias_grad, _, lse = arguments[_CALL_LENGTH : _CALL_LENGTH + 3]
    return _or_empty(layout.allocate_gradients(stored, options, needs_bias_grad)[0], lse)


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    merged, lse, residual, row_max, choice = output
    ctx.options = _read_options(inputs)
    if not choice.numel() and not torch.compiler.is_compiling():
        # The backward will choose, perhaps on a thread that does not see use_backend.
        ctx.options = ctx.options._replace(backend=current_settings(ctx.options.backend).forced)
    ctx.save_for_backward(merged, lse, residual, choice, *inputs[:_TENSOR_COUNT])
    ctx.described = describe_saved((*inputs[:_TENSOR_COUNT], merged, lse))
    ctx.mark_non_differentiable(residual, row_max, choice)
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, dout: Tensor | None, dlse: Tensor | None, *_: None) -> tuple[Any, ...]:
    merged, lse, residual, choice, *tensors = ctx.saved_tensors
    check_saved((*tensors, merged, lse), ctx.described)
    needed = ctx.needs_input_grad
    gradients = call_backward(
        tensors, ctx.options, needed, (merged, lse, residual, choice), dout, dlse
    )
    return *gradients, *[None] * (len(needed) - 5)


def call_backward(
    tensors: Sequence[Any],
    options: Options,
    needed: Sequence[bool],
    results: Sequence[Tensor],
    dout: Tensor | None,
    dlse: Tensor | None,
) -> list[Tensor | None]:
    """The needed gradients of the first five tensors; `results` lacks the row maxima."""
    dout = torch.zeros_like(results[0]) if dout is None else dout
    dlse = dlse if options.return_lse else None
    gradients = torch.ops.te_attn.attention_backward(
        *tensors, *options, needed[3], *results, dout, dlse
    )
    return [gradients[index] if needed[index] else None for index in range(5)]


def _save_again(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.options = _read_options(inputs)
    ctx.save_for_backward(*inputs[-3:], *inputs[:_TENSOR_COUNT])


def _differentiate_again(ctx: Any, *cotangents: Tensor) -> tuple[Any, ...]:
    # The saved output and lse get nothing: their part is counted through q, k and v.
    choice, dout, dlse, *tensors = ctx.saved_tensors
    *gradients, ddout, ddlse = differentiate_backward(
        layout.unflatten(tensors), ctx.options, _chosen(choice), dout, dlse, cotangents
    )
    return *gradients, *[None] * (len(ctx.needs_input_grad) - 7), ddout, ddlse


def _register(name: str, run: Any, fake: Any, save: Any, differentiate: Any) -> None:
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"te_attn::{name}", fake, lib=_library)
    torch.library.register_autograd(
        f"te_attn::{name}", differentiate, setup_context=save, lib=_library
    )


_register("attention", partial(_forward, True), partial(_fake_forward, True), _save, _differentiate)
_register(
    "inference", partial(_forward, False), partial(_fake_forward, False), _save, _differentiate
)
_register("attention_backward", _backward, _fake_backward, _save_again, _differentiate_again)


def _kept_scores_of_each(_: Any, axes: Sequence[Any], seeds: Tensor, *rest: Any) -> Any:
    kept = [torch.ops.te_attn.kept_scores(seed, *rest) for seed in seeds.unbind(axes[0])]
    return torch.stack(kept), 0


# An op, so that torch.func can take the kernels' dropout pattern from a seed that it has wrapped.
_library.define(
    "kept_scores(Tensor seed, SymInt[] shape, float dropout, int head_offset, int batch_offset)"
    " -> Tensor"
)
_library.impl("kept_scores", kept_scores, "CompositeExplicitAutograd")
torch.library.register_fake(
    "te_attn::kept_scores",
    lambda seed, shape, *_: seed.new_empty(shape, dtype=torch.bool),
    lib=_library,
)
torch.library.register_vmap("te_attn::kept_scores", _kept_scores_of_each, lib=_library)
