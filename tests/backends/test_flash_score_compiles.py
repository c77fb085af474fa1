"""Drawn score functions compile under NVRTC. This needs a build with CUDA, but no GPU.

Calls on the CPU go through the GPU's host code, which compiles their kernels and runs nothing.
"""

import logging
from random import Random

import pytest
import torch

from harness.draw import SEED
from te_attn._core import extension
from te_attn._core.device import made_up_device
from te_attn._core.operands import CAPTURED, Operands
from te_attn._core.options import Options
from te_attn._core.score.builder import Builder
from te_attn._core.score.operations import OPERATIONS
from te_attn._core.score.program import TYPE_OF_DTYPE
from te_attn._torch import devices
from te_attn._torch.backends import PLANNERS, flash
from te_attn._torch.op import plan
from te_attn._torch.op.attend import attend_checked
from te_attn._torch.selection import choices


@pytest.fixture(params=[86, 90], ids="sm{}".format)
def compiles_only(request, monkeypatch, tmp_path):
    if "flash_nvrtc" not in extension.built_parts(request.param):
        pytest.skip("needs NVRTC, and flash built for this architecture")
    gpu, kernels = made_up_device(f"sm{request.param}"), extension.part("flash")

    def plan_compiling(problem, options, _):
        return flash.launch(flash.gpu_kernels(problem, gpu, 0), problem, options, int)

    monkeypatch.setenv("TE_ATTN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(kernels, "kernels", kernels.compiler)
    monkeypatch.setitem(PLANNERS, "flash", plan_compiling)
    for module in (devices, plan):
        monkeypatch.setattr(module, "describe", lambda _: gpu)
    choices.revise()
    yield
    choices.revise()


def draw_function(random, operations=6):
    """The sum of some operations on earlier values, and the tensors that it reads."""
    builder, tensors = Builder(), []
    _, head, query, key = builder.positions
    values = [builder.score, *builder.positions, builder.constant(2), builder.constant(0.5)]
    total = builder.score
    for dtype in ("float32", *random.sample(sorted(TYPE_OF_DTYPE.keys() - {"float64"}), 2)):
        index = random.choice((query, key, builder.apply("sub", query, key)))
        values.append(builder.load(builder.capture(dtype, 2), (head, index)))
        total = builder.apply("add", total, values[-1])
        tensors.append(torch.zeros(2, 9, dtype=getattr(torch, dtype)))
    for name in random.sample(sorted(OPERATIONS), operations):
        _, takes, *_ = operation = OPERATIONS[name]
        usable = [x for x in values if takes != "bits" or builder.type_of(x) != "float32"]
        values.append(builder.apply(name, *random.choices(usable, k=operation.arity)))
        total = builder.apply("add", total, values[-1])
    return builder.finish(total), [x.requires_grad_(x.is_floating_point()) for x in tensors]


def test_a_drawn_function_compiles_once_for_all_lengths(compiles_only, request, caplog):
    function, tensors = draw_function(Random(f"{SEED} {request.node.name}"))
    options = Options(score_function=function.to_text(), backend="flash")
    compiled = []
    for length in (200, 230):
        q = torch.zeros(1, length, 2, 128, dtype=torch.bfloat16, requires_grad=True)
        caplog.clear()
        with caplog.at_level(logging.INFO, "DotProductAttention"):
            out = attend_checked(
                Operands(q, q, q, **dict(zip(CAPTURED, tensors, strict=False))), options
            )[0]
            torch.autograd.grad(out, (q, tensors[0]), out.detach())
        compiled.append(caplog.text.count("Scored<"))
    assert compiled == [3, 0]  # the forward, dq, and dk with dv
