"""Every problem that flash's rules accept has a kernel that fits, on each architecture.

This needs a build with CUDA, but no GPU. Calls on the CPU go through the GPU's host code as far as
the dry run that sizes the workspace, which raises if it finds no kernel.
"""

import contextlib
import logging
import re
from dataclasses import replace
from functools import partial
from random import Random
from types import SimpleNamespace

import pytest
import torch

import te_attn
from harness import Call, Case, make_data
from harness.draw import (
    FLOAT32_HEAD_SIZES,
    HEAD_SIZES,
    KINDS,
    SCALE,
    SEED,
    WIDE_HEAD_SIZES,
    draw_case,
    draw_long_keys,
    draw_many_heads,
    draw_short,
)
from te_attn._core import extension
from te_attn._core.device import made_up_device
from te_attn._core.nvrtc import kernels as nvrtc_kernels
from te_attn._core.nvrtc.compiler import compiles_for
from te_attn._core.nvrtc.kernels import kernel_set
from te_attn._torch import devices
from te_attn._torch.backends import PLANNERS, flash
from te_attn._torch.selection import choices

SIZES = [sizes for group in HEAD_SIZES.values() for sizes in group]
HALF = ["bf16", "fp16"]
DRAWS = {
    "plain": lambda random: draw_case(random, SIZES, HALF, False, 300),
    "featured": lambda random: draw_case(random, SIZES, HALF, True, 300),
    "short": lambda random: draw_short(random, SIZES, HALF),
    "many heads": lambda random: draw_many_heads(random, SIZES, HALF),
    "long keys": lambda random: draw_long_keys(random, SIZES, HALF, False, 2**17),
    "paged": lambda random: draw_long_keys(random, SIZES, HALF, True, 2**17),
    "wide": lambda random: draw_case(random, WIDE_HEAD_SIZES, HALF, True, 300),
    "float32": lambda random: random.choice([*KINDS.values()])(
        random, random.choice(FLOAT32_HEAD_SIZES), ["fp32"]
    ),
    "wide paged": lambda random: draw_long_keys(random, WIDE_HEAD_SIZES, HALF, True, 2**17),
}


class ReadyToLaunch(Exception):
    pass


@pytest.fixture
def has_nvrtc():
    return True


@pytest.fixture(params=[80, 86, 87, 89, 90, 100, 103, 110, 120, 121], ids="sm{}".format)
def dry_runs(request, monkeypatch, has_nvrtc):
    """Lists the passes that got as far as asking for their stream."""
    gpu, passes = made_up_device(f"sm{request.param}"), []
    built = extension.part("build").parts
    if not {part for part in gpu.built if part.startswith("flash_sm")} <= set(built):
        pytest.skip(f"this build lacks flash's kernels for {gpu}")

    if not has_nvrtc:
        gpu = replace(gpu, built=gpu.built - {"flash_nvrtc"})

    def stop():
        raise ReadyToLaunch

    def dry_run(run, *tensors):
        with contextlib.suppress(ReadyToLaunch):
            run(*tensors)
        passes.append(run.__name__)

    def plan(problem, options, _):
        launch = flash.launch(flash.gpu_kernels(problem, gpu, 0), problem, options, stop)
        return SimpleNamespace(
            forward=partial(dry_run, launch.forward), backward=partial(dry_run, launch.backward)
        )

    monkeypatch.setitem(PLANNERS, "flash", plan)
    monkeypatch.setattr(devices, "describe", lambda _: gpu)
    monkeypatch.setattr(flash, "_allocate_workspace", lambda _: None)
    choices.revise()
    with te_attn.use_backend("flash"):
        yield passes
    choices.revise()


def run_drawn(kind, count, request, monkeypatch, **changes):
    for number in range(count):
        case = DRAWS[kind](Random(f"{SEED} {request.node.name} {number}")).but(**changes)
        monkeypatch.setenv("TE_ATTN_FLASH_BACKWARD", case.backward)
        monkeypatch.setenv("NVTE_ALLOW_NONDETERMINISTIC_ALGO", str(1 - case.deterministic))
        try:
            Call(case, make_data(case, "cpu")).raw()
        except RuntimeError as error:
            pytest.fail(f"{case}: {error}")


@pytest.mark.parametrize("kind", DRAWS)
def test_drawn_problem_has_a_kernel(dry_runs, kind, request, monkeypatch):
    run_drawn(kind, count := round(40 * SCALE), request, monkeypatch)
    assert dry_runs.count("forward") > count / 2  # the others are empty


each_shared_memory_limit = pytest.mark.parametrize("dry_runs", [80, 86, 90], indirect=True)


@each_shared_memory_limit
@pytest.mark.parametrize("switch", ["TE_ATTN_PRECISE", "TE_ATTN_BATCH_INVARIANT"])
def test_a_switch_leaves_every_problem_a_kernel(dry_runs, switch, request, monkeypatch):
    monkeypatch.setenv(switch, "1")
    for kind in DRAWS:
        run_drawn(kind, count := round(20 * SCALE), request, monkeypatch)
    assert dry_runs.count("forward") > count * len(DRAWS) / 2


@each_shared_memory_limit
@pytest.mark.parametrize("has_nvrtc", [False])
@pytest.mark.parametrize("kind", [kind for kind in DRAWS if kind != "float32"])
def test_what_the_first_release_ran_needs_no_nvrtc(dry_runs, kind, request, monkeypatch):
    limits = {"train": False, "dropout": 0.0} if "wide" in kind else {}
    run_drawn(kind, count := round(30 * SCALE), request, monkeypatch, **limits)
    assert dry_runs.count("forward") > count / 2


@pytest.fixture
def compiler_log(monkeypatch, tmp_path, caplog):
    """Makes dry runs compile their kernels."""
    if not compiles_for(90):
        pytest.skip("needs NVRTC")
    monkeypatch.setenv("TE_ATTN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(extension.part("flash"), "kernels", extension.part("flash").compiler)
    # A set of its own, as the process keeps what it has compiled.
    monkeypatch.setattr(flash, "kernel_set", lambda arch, *_: kernel_set(arch, f"// {tmp_path}\n"))
    caplog.set_level(logging.DEBUG, "DotProductAttention")
    return caplog


BIASED = Case(256, 256, bias_type="post_scale_bias", bias_axes="1hqk", backward="two_pass")
STEP = Case(1, 4096, kv_heads=1, train=False)


@pytest.mark.parametrize(
    ("dry_runs", "cases", "expected"),
    [
        (
            80,
            [BIASED.but(seq_q=40, seq_kv=40), STEP],
            "sm80::forward sm80::backward sm80::bias_gradient sm80::decode",
        ),
        (90, [BIASED, STEP], "sm90::forward sm90::backward sm90::bias_gradient sm80::decode"),
        (90, [STEP.but(head_qk=576, head_v=512, values_in_keys=True)], "sm90::latent_forward"),
    ],
    indirect=["dry_runs"],
    ids=["sm80", "sm90", "latent"],
)
def test_nvrtc_compiles_each_header(dry_runs, cases, expected, compiler_log, monkeypatch):
    monkeypatch.setenv("TE_ATTN_PRECISE", "1")  # no precise kernel is built
    for case in cases:
        Call(case, make_data(case, "cpu")).raw()
    compiled = re.findall(r"Compiling te_attn::flash::(\S+?)_kernel<", compiler_log.text)
    assert set(compiled) == set(expected.split())


@pytest.fixture
def requested_kernels(monkeypatch, tmp_path):
    """Lists the kernels that dry runs would have NVRTC compile."""
    requested = []

    def note(_, sources):
        requested.extend(kernel for _, kernel in sources)
        return [("symbol", b"cubin")] * len(sources)

    monkeypatch.setattr(nvrtc_kernels, "compile_kernels", note)
    monkeypatch.setattr(extension.part("flash"), "kernels", extension.part("flash").compiler)
    monkeypatch.setattr(flash, "kernel_set", lambda arch, *_: kernel_set(arch, f"// {tmp_path}\n"))
    return requested


@pytest.mark.parametrize("dry_runs", [90], indirect=True)
@pytest.mark.parametrize("head", [32, 48, 80, 96, 160, 192, 256])
@pytest.mark.parametrize(
    ("keywords", "variant"),
    [({}, "Plain"), ({"softcap": 5.0}, r"(With|Only)<")],
    ids=["plain", "softcap"],
)
def test_a_call_gets_the_variant_for_its_features(
    dry_runs, requested_kernels, head, keywords, variant
):
    for batch, length in [(200, 40), (64, 90), (8, 300), (8, 1024), (1, 5000)]:
        q = torch.empty(length, batch, 6, head, dtype=torch.bfloat16, requires_grad=True)
        out = te_attn.attention(q, q, q, **keywords)
        torch.autograd.grad(out, q, out.detach())
    assert requested_kernels
    assert [kernel for kernel in requested_kernels if not re.search(variant, kernel)] == []


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("length", [40, 300, 20000])
def test_every_head_size_trains_with_every_feature(dry_runs, length, dtype):
    """The tensors are never touched, so they take no memory."""
    features = {
        "attention_dropout": 0.1,
        "softcap": 5.0,
        "attn_mask_type": "arbitrary",
        "attention_mask": torch.empty(length, length, dtype=torch.bool),
        "core_attention_bias_type": "post_scale_bias",
        "core_attention_bias": torch.empty(1, 1, length, length, requires_grad=True),
    }
    pairs = [(qk, v) for qk in range(8, 257, 8) for v in (qk, 64, 256)]
    pairs += [(qk, v) for qk in (64, 264, 384, 392, 512, 520, 576) for v in (64, 384, 512)]
    for head_qk, head_v in pairs:
        shapes = [(length, 2, 4, head_qk), (length, 2, 2, head_qk), (length, 2, 2, head_v)]
        qkv = [torch.empty(shape, dtype=dtype, requires_grad=True) for shape in shapes]
        for keywords in ({}, features):
            out = te_attn.attention(*qkv, **keywords)
            torch.autograd.grad(out, qkv, out.detach())
    assert dry_runs == ["forward", "backward"] * 2 * len(pairs)
