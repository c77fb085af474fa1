"""The selector under JAX: its choices, overrides, log and errors, on real and made-up devices."""

import logging
import re
import subprocess
import sys
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax_tools import ON_BOTH, assert_close, dtype_on, normal, qkv, with_gradients

import te_attn
from te_attn._core.device import made_up_device
from te_attn._core.extension import built_parts, part
from te_attn._core.rules import flash_plan
from te_attn.jax import _device_pass, _ffi, _selection, dot_product_attention

OUR_TARGET = jax.export.DisabledSafetyCheck.custom_call("te_attn")


def lowered(*arrays, **keywords):
    return jax.jit(partial(dot_product_attention, **keywords)).lower(*arrays).as_text()


@ON_BOTH
def test_flash_is_a_custom_call_with_no_callback(platform):
    text = lowered(*qkv(2, size=64, dtype=dtype_on(platform)))
    assert "custom_call @te_attn" in text and "backend=flash" in text and "callback" not in text


def test_what_flash_refuses_runs_in_jnp():
    with jax.enable_x64():
        assert "custom_call" not in lowered(*qkv(2, dtype=jnp.float64))


def test_use_backend_reaches_a_function_that_is_compiled_already(backends):
    attend = jax.jit(dot_product_attention)
    attend(*qkv(2))
    with te_attn.use_backend("unfused"):
        attend(*qkv(2))
        attend(*qkv(2))
    attend(*qkv(2))
    assert backends == ["flash", "unfused"]


def test_the_order_of_the_overrides(monkeypatch):
    monkeypatch.setenv("NVTE_FLASH_ATTN", "0")
    assert "@te_attn" not in lowered(*qkv(2))
    assert "@te_attn" in lowered(*qkv(2), implementation="flash")
    with te_attn.use_backend("flash"):
        assert "@te_attn" in lowered(*qkv(2), implementation="xla")
    monkeypatch.setenv("NVTE_UNFUSED_ATTN", "0")
    with pytest.raises(te_attn.NoBackendError) as caught:
        lowered(*qkv(2))
    assert caught.value.refusals["unfused"] == ["NVTE_UNFUSED_ATTN=0"]


def test_a_forced_backend_never_falls_back():
    with pytest.raises(te_attn.NoBackendError, match=r"(?s)fused is forced.*needs a CUDA device"):
        dot_product_attention(*qkv(2), implementation="cudnn")
    with pytest.raises(te_attn.NoBackendError, match="forward mode"):
        jax.jvp(partial(dot_product_attention, implementation="flash"), qkv(2), qkv(2))


def test_the_log_is_transformer_engines(caplog):
    _selection._select_and_log.cache_clear()
    with caplog.at_level(logging.DEBUG, "DotProductAttention"):
        lowered(*qkv(3, rows=7), is_causal=True)
    assert "'jax_version'" in caplog.text and "'mask_type': 'causal'" in caplog.text
    assert "Disabling FusedAttention as cuDNN needs a CUDA device" in caplog.text
    assert "Running with FlashAttention backend" in caplog.text


def test_another_platform_gets_unfused():
    def export(**keywords):
        function = jax.jit(with_gradients(partial(dot_product_attention, **keywords)))
        return jax.export.export(function, platforms=["tpu"])(*qkv(2)).mlir_module()

    assert "@te_attn" not in export()
    with pytest.raises(te_attn.NoBackendError, match="it has no kernels for tpu"):
        export(implementation="flash")


@pytest.mark.skipif(not part("flash"), reason="flash is not built for a GPU")
def test_lowering_for_a_gpu_sizes_the_scratch_and_runs_nothing(monkeypatch):
    gpu = replace(made_up_device("sm90", cudnn_version=0), built=built_parts(90))
    monkeypatch.setattr(_device_pass, "describe_device", lambda _: gpu)
    monkeypatch.setattr(_ffi, "_first_gpu", lambda: 0)
    q = jax.ShapeDtypeStruct((2, 4096, 16, 64), jnp.bfloat16)
    function = jax.jit(with_gradients(partial(dot_product_attention, is_causal=True)))
    exported = jax.export.export(function, platforms=["cuda"], disabled_checks=[OUR_TARGET])
    program = exported(q, q, q).mlir_module()
    scratch = max(map(int, re.findall(r"tensor<(\d+)xui8>", program)))
    assert all(f"{name}=" in program for name in ("arch", *flash_plan.Plan._fields))
    assert 4 * q.size < scratch < 5 * q.size  # dq's sums in float32


def test_symbolic_shapes_are_refused():
    q = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 16, 2, 8"), jnp.float32)
    with pytest.raises(ValueError, match="no symbolic shape"):
        jax.export.export(jax.jit(dot_product_attention))(q, q, q)


@ON_BOTH
def test_an_exported_program_runs_in_a_process_that_never_lowered_it(platform, tmp_path):
    pytest.importorskip("flatbuffers")
    arrays = qkv(2, rows=128, size=64, dtype=dtype_on(platform))
    function = jax.jit(with_gradients(partial(dot_product_attention, is_causal=True)))
    platforms = ["cuda" if platform == "gpu" else "cpu"]
    exported = jax.export.export(function, platforms=platforms, disabled_checks=[OUR_TARGET])
    (tmp_path / "program").write_bytes(exported(*arrays).serialize())
    jnp.savez(tmp_path / "arrays.npz", *(x.astype("float32") for x in arrays))
    script = f"""
import sys; sys.modules["torch"] = None
import jax, numpy, te_attn.jax
jax.config.update("jax_platforms", "{platforms[0]}")
program = jax.export.deserialize(bytearray(open("{tmp_path}/program", "rb").read()))
arrays = [x.astype("{arrays[0].dtype}") for x in numpy.load("{tmp_path}/arrays.npz").values()]
numpy.savez("{tmp_path}/results.npz", *map(numpy.float32, jax.tree.leaves(program.call(*arrays))))
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=te_attn.__path__[0] + "/..")
    results = list(jnp.load(tmp_path / "results.npz").values())
    assert_close(jax.tree.leaves(function(*arrays)), results)


def test_a_program_of_another_format_is_refused_with_the_reason():
    call = jax.ffi.ffi_call("te_attn", jax.ShapeDtypeStruct((1,), jnp.uint8))
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="another version of te_a"):
        call(description="format=0\n").block_until_ready()


@pytest.mark.gpu
@pytest.mark.skipif(not part("fused"), reason="fused is not built")
def test_fused_refuses_what_needs_a_guard():
    arrays = qkv(2, rows=128, size=64, dtype=jnp.bfloat16)
    assert "backend=fused" in lowered(*arrays, implementation="cudnn")
    with pytest.raises(te_attn.NoBackendError, match="under JAX it has no guard for a bias"):
        lowered(*arrays, normal(128, 128), implementation="fused")
