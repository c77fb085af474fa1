"""Compiling with NVRTC, and its cache on disk. A tiny kernel stands in for flash's."""

import logging
import os
import subprocess
import sys

import pytest

from te_attn._core.nvrtc import compiler, kernels

pytestmark = pytest.mark.skipif(not compiler.compiles_for(80), reason="needs NVRTC")

HEADERS = {"fill.cuh": "template <int kValue> __global__ void fill(int* x) { *x = kValue + 100; }"}
SOURCE = '#include "fill.cuh"\n'


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("TE_ATTN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(kernels, "_headers", lambda: HEADERS)
    return tmp_path / "cache"


@pytest.fixture
def fetch(caplog):
    """Gives a kernel's symbol and cubin, and whether it had to be compiled."""

    def fetch(kernel="fill<1>", arch=80, prelude="", source=SOURCE):
        caplog.clear()
        with caplog.at_level(logging.INFO, "DotProductAttention"):
            (image,) = kernels.compile_kernels(
                kernels.kernel_set(arch, prelude), [(source, kernel)]
            )
        return image, f"Compiling {kernel}" in caplog.text

    return fetch


def entries(root):
    return [path for path in root.glob("*/*") if path.suffix != ".lock"]


def test_a_kernel_is_compiled_once(fetch, root):
    image, compiled = fetch()
    assert compiled and image[0] == "_Z4fillILi1EEvPi" and image[1].startswith(b"\x7fELF")
    assert fetch() == (image, False)
    (entry,) = entries(root)
    assert entry.parent.stat().st_mode & 0o077 == 0


def test_several_kernels_come_back_in_order():
    sources = [(SOURCE, f"fill<{value}>") for value in (3, 1, 2, 1)]
    symbols = [symbol for symbol, _ in kernels.compile_kernels(kernels.kernel_set(90), sources)]
    assert symbols == [f"_Z4fillILi{value}EEvPi" for value in (3, 1, 2, 1)]


@pytest.mark.parametrize(
    "change",
    [{"kernel": "fill<2>"}, {"arch": 90}, {"prelude": "// x\n"}, {"source": SOURCE + "// x"}],
    ids=lambda change: next(iter(change)),
)
def test_another_program_has_its_own_entry(fetch, change):
    first, _ = fetch()
    assert fetch(**change)[1]
    assert fetch() == (first, False)


def test_other_headers_or_another_nvrtc_compile_again(fetch, monkeypatch):
    first, _ = fetch()
    edited = {name: text.replace("100", "200") for name, text in HEADERS.items()}
    monkeypatch.setattr(kernels, "_headers", lambda: edited)
    second, compiled = fetch()
    assert compiled and second != first
    major, minor = compiler.version()
    monkeypatch.setattr(compiler, "version", lambda: (major, minor - 1 if minor else 1))
    assert fetch()[1]


@pytest.mark.parametrize(
    "damage",
    [lambda _: b"", lambda x: x[:20], lambda x: x[:-1], lambda x: x[:-9] + b"?" + x[-8:]],
    ids=["empty", "cut_in_checksum", "cut_in_cubin", "changed"],
)
def test_a_damaged_entry_is_replaced(fetch, root, damage):
    image, _ = fetch()
    (entry,) = entries(root)
    entry.write_bytes(damage(entry.read_bytes()))
    assert fetch() == (image, True)
    assert fetch() == (image, False)


@pytest.mark.parametrize("mode", [0o770, 0o707], ids=oct)
def test_a_folder_that_others_can_write_is_not_used(fetch, root, caplog, mode):
    image, _ = fetch()
    (entry,) = entries(root)
    entry.parent.chmod(mode)
    assert fetch() == (image, True)
    assert f"other users can write to {entry.parent}" in caplog.text
    assert fetch("fill<2>")[1] and entries(root) == [entry]


def test_a_cache_that_cannot_be_made_costs_only_time(fetch, root, caplog):
    root.write_text("a file in the folder's place")
    assert fetch()[1] and fetch()[1]
    assert "cannot keep a compiled kernel" in caplog.text


def test_a_failure_gives_the_compilers_message_and_stores_nothing(fetch, root):
    with pytest.raises(RuntimeError, match=r"(?s)fill<1>.*TE_ATTN_NVRTC=0.*out of date"):
        fetch(source=SOURCE + 'static_assert(false, "out of date");')
    assert not entries(root)


ONE_OF_MANY = f"""
import logging, sys
sys.modules["torch"] = None  # for a quick start
from te_attn._core.nvrtc import compiler, kernels

logging.basicConfig(level="INFO", stream=sys.stdout, format="%(message)s")
kernels._headers = lambda: {HEADERS!r}
print(compiler.version(), flush=True)
input()
print(kernels.compile_kernels(kernels.kernel_set(80), [({SOURCE!r}, "fill<1>")]))
"""


def test_of_eight_processes_one_compiles(root):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "env": environment}
    processes = [subprocess.Popen([sys.executable, "-c", ONE_OF_MANY], **pipes) for _ in range(8)]
    for process in processes:
        process.stdout.readline()
    for process in processes:  # now all are ready
        print(file=process.stdin, flush=True)
    outputs = [process.communicate()[0] for process in processes]
    assert [process.returncode for process in processes] == [0] * 8
    assert sum("Compiling" in output for output in outputs) == 1
    assert len({output.splitlines()[-1] for output in outputs}) == len(entries(root)) == 1


def test_why_it_does_not_compile(monkeypatch):
    assert compiler.refusal(80) is None
    assert "does not know sm999" in compiler.refusal(999)
    monkeypatch.setattr(compiler, "version", lambda: (12, 4))
    assert "12.4 is older than 12.6" in compiler.refusal(80)
    monkeypatch.setattr(compiler, "_library", lambda: None)
    assert "not found" in compiler.refusal(80)
    monkeypatch.setenv("TE_ATTN_NVRTC", "0")
    assert compiler.refusal(80) == "TE_ATTN_NVRTC=0" and not compiler.compiles_for(80)
