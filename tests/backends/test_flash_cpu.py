"""What is particular to flash on the CPU: instruction sets, threads and memory."""

import os
import subprocess
import sys
from pathlib import Path
from random import Random

import pytest
import torch

import te_attn
from harness import Case, check, run
from harness.draw import HEAD_SIZES, draw_case
from harness.targets import FLASH_CPU
from te_attn._core.extension import part

INSTRUCTION_SETS = {
    "avx512": {"avx512f", "avx512dq", "avx512bw", "avx512vl"},
    "avx2": {"avx2", "fma"},
    "portable": set(),
}


@pytest.mark.parametrize("name", INSTRUCTION_SETS)
def test_each_instruction_set(name, monkeypatch):
    if name not in part("flash_cpu").instruction_sets:
        pytest.skip(f"this processor has no {name}")
    monkeypatch.setenv("TE_ATTN_CPU_ISA", name)
    sizes = HEAD_SIZES["dmixed"] + HEAD_SIZES["dodd"] + [(576, 512)] * 3
    dtypes = ["fp32", "fp32", "bf16", "fp16"]
    check([draw_case(Random(n), sizes, dtypes, n % 4 > 0, 200) for n in range(40)], FLASH_CPU)


def test_the_widest_instruction_set_of_the_processor_comes_first():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    expected = [name for name, needed in INSTRUCTION_SETS.items() if needed <= flags]
    assert list(part("flash_cpu").instruction_sets) == expected


def test_an_unknown_instruction_set_is_named(monkeypatch):
    monkeypatch.setenv("TE_ATTN_CPU_ISA", "sse9")
    with pytest.raises(ValueError, match=r"TE_ATTN_CPU_ISA is 'sse9'.*portable"):
        run(Case(8, 8), FLASH_CPU)


@pytest.mark.parametrize("kv_heads", [1, 4])
def test_any_number_of_threads_gives_the_same_bits(kv_heads):
    features = {"bias_type": "post_scale_bias", "bias_axes": "11qk", "softmax_type": "learnable"}
    case = Case(300, 400, 1, kv_heads=kv_heads, dtype="fp32", dropout=0.1, **features)
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 2, 7):
            torch.set_num_threads(threads)
            results.append(run(case, FLASH_CPU))
    finally:
        torch.set_num_threads(before)
    for result in results[1:]:
        torch.testing.assert_close(result, results[0], rtol=0, atol=0)


def test_the_environment_changes_the_choice(monkeypatch):
    module, q = te_attn.DotProductAttention(2, 16), torch.randn(9, 1, 2, 16)
    for value, backend in (("1", "flash"), ("0", "unfused")):
        monkeypatch.setenv("NVTE_FLASH_ATTN", value)
        module(q, q, q)
        assert module.last_selection.backend == backend


MEASURE_MEMORY = """
import re, torch, te_attn

def peak_after(length):
    q = torch.randn(length, 1, 1, 16, requires_grad=True)
    te_attn.attention(q, q, q, backend="flash").sum().backward()
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024

print(-peak_after(64) + peak_after(16384))
"""


def test_memory_is_linear_in_length():
    """q takes 1 MiB, and its scores would take 1024."""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    printed = subprocess.check_output([sys.executable, "-c", MEASURE_MEMORY], env=environment)
    assert float(printed) < 32
