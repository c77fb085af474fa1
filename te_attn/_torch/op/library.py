"""The op as torch.library knows it: for compile, export, meta tensors and dispatch modes.

It selects when it runs, not when it is traced, and the shapes and strides of its results are the
same on every backend. The forward returns its choice, as a tensor on the CPU, for the backward.
Inductor cannot put an op with CPU tensors in a CUDA graph, so `inference` is the same op without.
"""

from __future__ import annotations

import zlib
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from te_attn._core.operands import CAPTURED, DIFFERENTIABLE, Operands, Results
from te_attn._core.options import Options
from te_attn._core.rules import BACKENDS
from te_attn._torch.internals import is_exporting
from te_attn._torch.op import flops, layout, saved
from te_attn._torch.op.cache import ORDINARY
from te_attn._torch.op.higher_order import differentiate_backward
from te_attn._torch.op.planning import Needs, plan_backward, plan_forward
from te_attn._torch.op.schema import Schema
from te_attn._torch.op.steps import copied_slopes, with_slopes
from te_attn._torch.selection.choices import current_settings
from te_attn._torch.selection.record import Record, find_record

_FORWARD = Schema(
    {"needs_grad": "bool", "needs_bias_grad": "bool", "record": "Tensor?"},
    ("out", "lse", "lse_residual", "row_max", "choice", "out_residual"),
)
_BACKWARD = Schema(
    {"needs_bias_grad": "bool"}
    | dict.fromkeys(("out", "lse", "lse_residual", "choice", "dout"), "Tensor")
    | {"dlse": "Tensor?"},
    [f"d{name}" for name in DIFFERENTIABLE],
    "out_residual",
)


def call_op(operands: Operands, options: Options, needs: Needs, record: Record | None) -> Any:
    """The output, the lse, and the row maxima, which are empty unless asked for."""
    key = None if record is None or not _keeps_records(operands.q) else record.key
    names_choice = any(needs) or options.dropout or key is not None
    op = torch.ops.te_attn.attention if names_choice else torch.ops.te_attn.inference
    out, lse, _, row_max, *_ = op(*_FORWARD.write(operands, options, *needs, key))
    return out, lse, row_max


def _keeps_records(q: Tensor) -> bool:
    """An exported graph outlives its module, and fake tensors do not mix with a real key."""
    if is_exporting():
        return False
    return torch.compiler.is_dynamo_compiling() or (type(q) in ORDINARY and not q.is_meta)


def differentiate(
    operands: Operands, options: Options, wanted: Mapping[str, bool], given: Sequence[Any]
) -> dict[str, Tensor | None]:
    """The gradient of each differentiable operand, or None if it is not wanted."""
    out, lse, residual, choice, out_residual, dout, dlse = given
    dout = torch.zeros_like(out) if dout is None else dout
    dlse = dlse if options.return_lse else None
    own = (bool(wanted.get("bias")), out, lse, residual, choice, dout, dlse, out_residual)
    options = with_captured_gradients(options, wanted)
    gradients = torch.ops.te_attn.attention_backward(*_BACKWARD.write(operands, options, *own))
    pairs = zip(DIFFERENTIABLE, gradients, strict=True)
    return {name: gradient if wanted.get(name) else None for name, gradient in pairs}


def with_captured_gradients(options: Options, wanted: Mapping[str, bool]) -> Options:
    bits = [1 << slot for slot, name in enumerate(CAPTURED) if wanted.get(name)]
    return options._replace(captured_gradients=sum(bits))


def as_choice(backend: str) -> Tensor:
    """A backend's name as a tensor, which a graph can save for its backward."""
    return torch.full((1,), zlib.crc32(backend.encode()), device="cpu")


def _chosen(choice: Tensor) -> str | None:
    """None after `inference`, which leaves the choice to the backward."""
    if not choice.numel():
        return None
    code = int(choice)
    return next(name for name in BACKENDS if zlib.crc32(name.encode()) == code)


def _or_empty(tensors: Sequence[Tensor | None], like: Tensor) -> tuple[Tensor, ...]:
    """An op cannot return None."""
    return tuple(like.new_empty(0) if tensor is None else tensor for tensor in tensors)


def _fakes(specs: Sequence[layout.Spec | None], like: Tensor) -> list[Any]:
    return [spec and like.new_empty(spec.shape, dtype=spec.dtype) for spec in specs]


def _forward(names_choice: bool, *arguments: Any) -> tuple[Tensor, ...]:
    operands, options, (needs_grad, needs_bias_grad, key) = _FORWARD.read(arguments)
    operands = with_slopes(operands, options, copied_slopes)
    plan = plan_forward(operands, options, (needs_grad, needs_bias_grad), wants_lse=True)
    out, lse, residual, row_max, out_residual = plan.run(operands)
    if record := find_record(key):
        plan.report(record, operands)
    choice = as_choice(plan.selection.backend) if names_choice else None
    return _or_empty((out, lse, residual, row_max, choice, out_residual), lse)


def _fake_forward(names_choice: bool, *arguments: Any) -> tuple[Tensor, ...]:
    operands, options, (needs_grad, _, _) = _FORWARD.read(arguments)
    specs = layout.result_specs(layout.canonical(operands, options), options, needs_grad)
    out, lse, residual, row_max, out_residual = _fakes(specs, operands.q)
    place = "meta" if operands.q.device.type == "meta" else "cpu"
    choice = torch.empty(1, dtype=torch.int64, device=place) if names_choice else None
    return _or_empty((out, lse, residual, row_max, choice, out_residual), lse)


def _backward(*arguments: Any) -> tuple[Tensor, ...]:
    operands, options, own = _BACKWARD.read(arguments)
    needs_bias_grad, out, lse, residual, choice, dout, dlse, out_residual = own
    residual, out_residual = (
        x if x is not None and x.numel() else None for x in (residual, out_residual)
    )
    results = Results(out, lse, residual, None, out_residual)
    dlse = None if dlse is None else dlse.contiguous()
    given = with_slopes(operands, options, copied_slopes), results, dout, dlse
    plan = plan_backward(given, options, needs_bias_grad, _chosen(choice))
    return _or_empty(plan.run(*given), lse)


def _fake_backward(*arguments: Any) -> tuple[Tensor, ...]:
    operands, options, (needs_bias_grad, _, lse, *_) = _BACKWARD.read(arguments)
    return _or_empty(_fakes(layout.gradient_specs(operands, options, needs_bias_grad), lse), lse)


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    out, lse, residual, row_max, choice, out_residual = output
    operands, ctx.options, _ = _FORWARD.read(inputs)
    if not choice.numel() and not torch.compiler.is_compiling():
        # The backward will choose, perhaps on a thread that does not see use_backend.
        ctx.options = ctx.options._replace(backend=current_settings(ctx.options.backend).forced)
    ctx.save_for_backward(*operands, out, lse, residual, choice, out_residual)
    ctx.described = saved.describe((*operands, out, lse))
    ctx.mark_non_differentiable(residual, row_max, choice, out_residual)
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, dout: Tensor | None, dlse: Tensor | None, *_: None) -> tuple[Any, ...]:
    *tensors, out, lse, residual, choice, out_residual = ctx.saved_tensors
    saved.check_unchanged((*tensors, out, lse), ctx.described)
    wanted = dict(zip(_FORWARD.names, ctx.needs_input_grad, strict=False))
    given = out, lse, residual, choice, out_residual, dout, dlse
    found = differentiate(Operands(*tensors), ctx.options, wanted, given)
    return tuple(map(found.get, wanted))


def _save_again(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    operands, ctx.options, (*_, choice, dout, dlse, _) = _BACKWARD.read(inputs)
    ctx.save_for_backward(*operands, choice, dout, dlse)


def _derive_again(ctx: Any, *cotangents: Tensor) -> tuple[Any, ...]:
    # The saved output and lse get nothing: their part is counted through q, k and v.
    *tensors, choice, dout, dlse = ctx.saved_tensors
    weights = dict(zip(DIFFERENTIABLE, cotangents, strict=True))
    operands, backend = Operands(*tensors), _chosen(choice)
    found = differentiate_backward(operands, ctx.options, backend, dout, dlse, weights)
    return tuple(map(found.get, _BACKWARD.names[: len(ctx.needs_input_grad)]))


_library = torch.library.Library("te_attn", "DEF")


def _register(name: str, schema: Schema, run: Any, fake: Any, save: Any, derive: Any) -> None:
    uses_cpu = () if name == "inference" else (torch.Tag.cudagraph_unsafe,)
    _library.define(name + schema.text, tags=(torch.Tag.pt2_compliant_tag, *uses_cpu))
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"te_attn::{name}", fake, lib=_library)
    torch.library.register_autograd(f"te_attn::{name}", derive, setup_context=save, lib=_library)


for _name, _names_choice in (("attention", True), ("inference", False)):
    _kernels = partial(_forward, _names_choice), partial(_fake_forward, _names_choice)
    _register(_name, _FORWARD, *_kernels, _save, _differentiate)
_register("attention_backward", _BACKWARD, _backward, _fake_backward, _save_again, _derive_again)
flops.register(["attention", "inference"], _FORWARD, (1, 1))
flops.register(["attention_backward"], _BACKWARD, (3, 2))  # the scores again, dq and dk; dp and dv
