"""When flash uses its 8-bit kernels, and that each such call has one. This needs no GPU."""

import itertools
from types import SimpleNamespace

import pytest
import torch
from test_flash_fits import compiler_log, dry_runs, has_nvrtc  # noqa: F401

import te_attn
from te_attn._core.device import made_up_device
from te_attn._core.problem import Problem
from te_attn._core.selection.selector import select
from te_attn._core.selection.settings import Settings
from te_attn._torch import devices
from te_attn._torch.op import plan
from te_attn.integrations.flash_attn import flash_attn_with_kvcache

E4M3 = torch.float8_e4m3fn
LONG = {"dtype": "bfloat16", "batch": 1, "heads": 16, "kv_heads": 16, "fp8": True}
LONG |= {"head_qk": 128, "head_v": 128, "seq_q": 16384, "seq_kv": 16384}


@pytest.mark.parametrize(
    "change", [{}, {"needs_grad": True}, {"has_sink": True, "window": (-1, 0)}]
)
def test_long_rows_are_quantised_on_hopper(change):
    selection = select(Problem(**LONG | change), made_up_device("sm90"), Settings())
    assert selection.backend == "flash" and selection.uses_fp8


@pytest.mark.parametrize(
    ("arch", "change", "reason"),
    [
        ("sm80", {}, "need Hopper"),
        ("sm90", {"seq_q": 1024, "seq_kv": 1024}, "less than quantising costs"),
        ("sm90", {"seq_q": 4096, "seq_kv": 4096}, "less than quantising costs"),
        ("sm90", {"window": (256, 0)}, "less than quantising costs"),
        ("sm90", {"seq_q": 1}, "less than quantising costs"),
        ("sm90", {"seq_kv": 1 << 17, "padding": "cu_seqlens"}, "how full"),
        ("sm90", {"head_qk": 64, "head_v": 64}, "head sizes"),
        ("sm90", {"softcap": 30.0}, "softcap"),
        ("sm90", {"dropout": 0.1}, "dropout"),
        ("sm90", {"dtype": "float32"}, "float32"),
    ],
)
def test_a_call_that_would_gain_nothing_stays_in_16_bits(arch, change, reason):
    selection = select(Problem(**LONG | change), made_up_device(arch), Settings())
    assert not selection.uses_fp8 and reason in selection.why_16_bits


@pytest.mark.parametrize("q_dtype", [torch.float16, E4M3])
def test_every_e4m3_call_has_a_kernel(dry_runs, monkeypatch, q_dtype):  # noqa: F811
    """The tensors are never touched, so they take no memory."""
    monkeypatch.setattr(plan, "describe", devices.describe)
    monkeypatch.setattr(plan, "Widening", lambda *_: SimpleNamespace(forward=lambda *_: None))
    sizes = [(16, 16), (64, 64), (96, 128), (192, 128), (256, 256), (320, 48), (576, 512)]
    calls = itertools.product(sizes, (1, 9, 500), (0, 3, 16), (0.0, 5.0))
    for (head_qk, head_v), rows, page_size, softcap in calls:
        dry_runs.clear()
        q, table = torch.empty(2, rows, 8, head_qk, dtype=q_dtype), None
        pages = (2, 960)
        if page_size:
            pages, table = (5, page_size), torch.zeros(2, 960 // page_size, dtype=torch.int32)
        k, v = (torch.empty(*pages, 2, size, dtype=E4M3) for size in (head_qk, head_v))
        flash_attn_with_kvcache(q, k, v, block_table=table, softcap=softcap)
        may_be_widened = q_dtype == E4M3 and rows == 500 and not page_size
        assert dry_runs == ["forward"] or may_be_widened


@pytest.mark.parametrize("dry_runs", [90], indirect=True)
@pytest.mark.parametrize("head", [128, 256])
@pytest.mark.parametrize("dtype", [E4M3, torch.bfloat16], ids=["e4m3", "quantised"])
def test_ptxas_does_not_serialise_the_products(dry_runs, compiler_log, monkeypatch, dtype, head):  # noqa: F811
    """These kernels are short of registers, and the build checks only those that it compiles."""
    monkeypatch.setattr(plan, "describe", devices.describe)
    x = torch.empty(1, 16384, 4, head, dtype=dtype)
    te_attn.attention(x, x, x, qkv_format="bshd", fp8=dtype != E4M3)
    assert "EightBitConfig" in compiler_log.text and "registers" in compiler_log.text
    assert "Potential Performance Loss" not in compiler_log.text
