"""Devices, streams, threads, CUDA graphs, caches and memory, on every backend."""

import gc
import os
import runpy
import shutil
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import te_attn
from harness import targets
from te_attn._core import extension
from te_attn._torch.backends.fused.plans import build_plan
from te_attn._torch.op import cache, replay
from te_attn._torch.selection import choices

every_backend = targets.on(targets.BACKENDS)
every_gpu_backend = targets.on([target for target in targets.BACKENDS if target.is_gpu])
CLOSE = {"rtol": 2**-6, "atol": 2e-2}


def randn(*shape, device):
    return torch.randn(shape, device=device).bfloat16().requires_grad_()


def train(qkv, **keywords):
    keywords = {"qkv_format": "bshd", **keywords}
    out = te_attn.attention(qkv_layer=qkv, **keywords)
    return out.detach(), torch.autograd.grad(out, qkv, out.detach())[0]


def on_cpu(qkv, **keywords):
    """The same call in float32, by code that has nothing to do with streams or graphs."""
    with te_attn.use_backend("unfused"):
        results = train(qkv.detach().cpu().float().requires_grad_(), **keywords)
    return tuple(result.to(qkv) for result in results)


def assert_near(results, expected):
    for got, wanted in zip(results, expected, strict=True):
        assert (got.float() - wanted.float()).norm() <= 0.015 * wanted.float().norm()


def thd(lengths, longest):
    return {
        "qkv_format": "thd",
        "attn_mask_type": "padding_causal",
        **dict.fromkeys(("cu_seqlens_q", "cu_seqlens_kv"), lengths),
        **dict.fromkeys(("max_seqlen_q", "max_seqlen_kv"), longest),
    }


@every_gpu_backend
def test_second_device(target):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    with target.active(), torch.cuda.device(0):
        for device in ("cuda:0", "cuda:1"):
            qkv = randn(2, 64, 3, 4, 64, device=device)
            assert_near(train(qkv), on_cpu(qkv))
            assert torch.cuda.current_device() == 0


@every_backend
def test_four_threads_on_a_cold_cache(target):
    target.require()
    inputs = [randn(1, 128, 3, 2, 48, device=target.device) for _ in range(4)]
    together, calls = threading.Barrier(4), 50 if target.is_gpu else 10
    default_stream = torch.cuda.current_stream() if target.is_gpu else None

    def work(source):
        stream = torch.cuda.Stream() if target.is_gpu else None
        together.wait(timeout=60)
        with (
            te_attn.use_backend(target.backend),
            torch.cuda.stream(stream) if stream else nullcontext(),
        ):
            if stream:
                stream.wait_stream(default_stream)
            results = []
            for _ in range(calls):
                qkv = torch.full_like(source, torch.nan)
                if stream:
                    torch.cuda._sleep(200_000)  # a kernel on another stream would now read NaN
                results.append(train(qkv.copy_(source.detach()).requires_grad_()))
            if stream:
                stream.synchronize()
        return results

    choices.reset()
    with target.active(), ThreadPoolExecutor(4) as pool:
        for source, results in zip(inputs, list(pool.map(work, inputs)), strict=True):
            torch.testing.assert_close(results, [train(source)] * calls, **CLOSE)


def test_use_backend_stays_in_its_thread():
    with te_attn.use_backend("unfused"), ThreadPoolExecutor(1) as pool:
        assert pool.submit(choices.current_settings).result().forced is None


@every_backend
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_steps_leak_nothing_without_the_collector(target, reentrant):
    target.require()
    module = te_attn.DotProductAttention(2, 64, attention_dropout=0.1, qkv_format="bshd")
    qkv = randn(3, 1, 512 if target.is_gpu else 32, 2, 64, device=target.device)
    storages, allocated = [], []

    def block(qkv):
        qkv = qkv * 2
        out = module(*qkv)
        storages.extend(weakref.ref(tensor.untyped_storage()) for tensor in (qkv, out))
        return out.square()

    checkpoint(torch.sin, qkv, use_reentrant=reentrant)  # its first call imports, and keeps a frame
    gc.collect()
    gc.disable()
    try:
        with target.active():
            for _ in range(50):
                checkpoint(block, qkv, use_reentrant=reentrant).sum().backward()
                allocated.append(torch.cuda.memory_allocated() if target.is_gpu else 0)
        assert len(storages) >= 100 and not any(storage() is not None for storage in storages)
        assert allocated[4] == allocated[49]
    finally:
        gc.enable()


def test_changing_lengths_leave_the_caches_bounded(monkeypatch):
    monkeypatch.setattr(replay, "MAX_REMEMBERED", 100)
    q, kv = torch.randn(1, 1, 1, 8), torch.randn(1100, 1, 1, 8)
    for length in range(1, 1101):
        te_attn.attention(q, kv[:length], kv[:length], attention_dropout=0.1)
    for function in (choices.choose, extension.native):
        assert function.cache_info().currsize <= 1024
    assert len(cache.entries) <= cache.MAX_ENTRIES
    assert len(replay._backends) == 100


@pytest.mark.gpu
def test_changing_lengths_build_few_plans():
    """Decoding, then packed batches."""
    q, kv = randn(2, 1, 4, 64, device="cuda"), randn(2, 512, 2, 4, 64, device="cuda")
    before = build_plan.cache_info()
    with torch.no_grad(), targets.FUSED.active():
        for length in range(1, 513):
            cached = kv[:, :length].contiguous()
            te_attn.attention(q, kv_layer=cached, qkv_format="bshd", attn_mask_type="no_mask")
    with targets.FUSED.active():
        for step in range(200):
            lengths = torch.tensor([0, 40 + step, 100 + 3 * step], dtype=torch.int32, device="cuda")
            train(randn(100 + 3 * step, 3, 4, 64, device="cuda"), **thd(lengths, 60 + 2 * step))
    after = build_plan.cache_info()
    built, reused = after.misses - before.misses, after.hits - before.hits
    assert built + reused > 0, "cuDNN was never asked for a plan"
    assert built <= 32


def captured(step):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = step()

    def run():
        graph.replay()
        return [result.clone() for result in results]

    return run


@every_gpu_backend
def test_cuda_graph_follows_the_lengths_and_draws_new_dropout(target):
    with target.active():
        qkv = randn(128, 3, 4, 64, device="cuda")
        lengths = torch.tensor([0, 64, 128], dtype=torch.int32, device="cuda")
        dropping = captured(lambda: train(qkv, **thd(lengths, 128), attention_dropout=0.1))
        plain = captured(lambda: train(qkv, **thd(lengths, 128)))
    assert not torch.equal(dropping()[0], dropping()[0])
    for boundary in (64, 30):
        lengths[1] = boundary
        assert_near(plain(), on_cpu(qkv, **thd(lengths, 128)))


@every_gpu_backend
def test_compiler_may_capture_an_inference_call(target):
    torch.compiler.reset()

    def attend(qkv):
        return te_attn.attention(qkv_layer=-qkv, qkv_format="bshd")

    compiled = torch.compile(attend, mode="reduce-overhead", fullgraph=True)
    with target.active():
        for _ in range(4):
            qkv = randn(2, 64, 3, 4, 64, device="cuda")
            assert_near([compiled(qkv.detach())], on_cpu(-qkv)[:1])


@every_gpu_backend
def test_compiler_may_capture_cuda_graphs(target):
    torch.compiler.reset()
    module = te_attn.DotProductAttention(4, 64, qkv_format="bshd")
    compiled = torch.compile(lambda qkv: module(qkv_layer=-qkv), mode="reduce-overhead")
    with target.active():
        for _ in range(4):
            torch.compiler.cudagraph_mark_step_begin()
            qkv = randn(2, 64, 3, 4, 64, device="cuda")
            out = compiled(qkv)
            gradient = torch.autograd.grad(out, qkv, out.detach())[0]
            assert_near((out, -gradient), on_cpu(-qkv))


@every_gpu_backend
@pytest.mark.parametrize("kind", ["mask", "lengths", "thd", "alibi_and_dropout"])
def test_no_host_synchronisation_after_warm_up(target, kind):
    target.require()
    real = torch.randint(1, 65, (32,), device="cuda")
    lengths = torch.nn.functional.pad(real.cumsum(0), (1, 0)).int()
    mask = torch.arange(64, device="cuda") >= real[:, None, None, None]
    keywords = {
        "mask": {"attn_mask_type": "padding", "attention_mask": mask},
        "lengths": {"attn_mask_type": "padding", "cu_seqlens_q": lengths, "cu_seqlens_kv": lengths},
        "thd": thd(lengths, 64),
        "alibi_and_dropout": {"core_attention_bias_type": "alibi", "attention_dropout": 0.1},
    }[kind]
    qkv = randn(*((2048,) if kind == "thd" else (32, 64)), 3, 4, 64, device="cuda")
    with target.active():
        train(qkv, **keywords)
        torch.cuda.set_sync_debug_mode("error")
        try:
            results = train(qkv, **keywords)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert all(result.isfinite().all() for result in results)


def run_alone(script, package_parent, tmp_path):
    """In a process with no GPU, no compiler and no library path."""
    environment = {"PYTHONPATH": str(package_parent), "CUDA_VISIBLE_DEVICES": "", "PATH": ""}
    environment["HOME"] = os.environ.get("HOME", "")
    command = [sys.executable, "-c", f"import sys, torch, te_attn\n{script}"]
    done = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
    return done.stdout + done.stderr


def test_bare_machine_runs_and_explains_what_is_missing(tmp_path):
    script = """
module = te_attn.DotProductAttention(1, 8, backend="unfused")
print("sum", module(*torch.ones(3, 4, 1, 1, 8)).sum().item())
print("fused:", *module.last_selection.refusals["fused"])
print("compiler imported:", "torch._dynamo" in sys.modules)
"""
    output = run_alone(script, Path(te_attn.__file__).parents[1], tmp_path)
    assert "sum 32.0" in output and "compiler imported: False" in output, output
    assert "CPU" in output.split("fused:")[1]


def test_package_with_a_broken_extension_imports_and_says_so(tmp_path):
    shutil.copytree(Path(te_attn.__file__).parent, tmp_path / "te_attn")
    for library in tmp_path.glob("te_attn/*.so"):
        library.write_bytes(b"")
    output = run_alone("te_attn.attention(*torch.ones(3, 4, 1, 1, 8))", tmp_path, tmp_path)
    assert "NoBackendError" in output and "extension did not load" in output, output


def test_old_torch_is_named(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.8.1+cu128")
    with pytest.raises(ImportError, match=r"needs torch 2\.9 or later, and this is 2\.8\.1"):
        runpy.run_path(te_attn._torch.__file__)
