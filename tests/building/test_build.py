"""The build's decisions, on made-up source trees and drivers."""

import shutil
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from build_support import ROOT, BuildError, dependencies
from build_support import config as config_module
from build_support.compile import build_extension, check_hopper_code
from build_support.config import Config
from build_support.ptxas import find_faults
from build_support.targets import Driver, Target, gencode_flags, parse_arch_list
from build_support.toolkit import Toolkit
from build_support.units import Planner
from te_attn._core import extension

TOOLKIT = Toolkit(Path("/cuda/bin/nvcc"), (13, 0), frozenset({75, 80, 86, 90, 120}), (), ())
SOURCES = """
    bindings/module.cpp bindings/build_info.cpp unfused/bindings.cpp unfused/softmax.cu
    fused/graph.cpp fused/rows.cu flash/bindings.cpp flash/sm80/forward_kernels.cu
    flash/sm90/forward_kernels.cu flash/cpu/a_avx512.cpp flash/cpu/b_avx2.cpp flash/cpu/c.cpp
"""
SPILL = """ptxas info    : Function properties for {}
    16 bytes stack frame, {} bytes spill stores, 8 bytes spill loads
ptxas info    : Used 168 registers, used 16 barriers
"""


@pytest.fixture
def tree(tmp_path):
    for name in SOURCES.split():
        path = tmp_path / "csrc" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    return tmp_path


def config_for(archs, root, **fields):
    return Config(targets=parse_arch_list(archs), root=root, **fields)


def plan(archs, root):
    return Planner(config_for(archs, root), TOOLKIT if archs else None, [Path("/python")])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", []),
        ("9.0a", [(90, False)]),
        ("12.0+PTX; 8.0,8.0", [(80, False), (120, True)]),
        ("Ampere 8.6", [(80, False), (86, True)]),
    ],
)
def test_arch_list(text, expected):
    assert list(parse_arch_list(text)) == expected


def test_ptx_is_embedded_only_when_asked_for():
    assert gencode_flags(parse_arch_list("8.0 9.0+PTX")) == [
        "-gencode=arch=compute_80,code=sm_80",
        "-gencode=arch=compute_90,code=sm_90",
        "-gencode=arch=compute_90,code=compute_90",
    ]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("TORCH_CUDA_ARCH_LIST", "sm90"),
        ("TORCH_CUDA_ARCH_LIST", "9"),
        ("TE_ATTN_BUILD_PARTS", "flush"),
        ("MAX_JOBS", "0"),
        ("MAX_JOBS", "many"),
    ],
)
def test_bad_variables_are_named(name, value):
    with pytest.raises(BuildError, match=f"{name}.*{value}"):
        Config.from_environment({name: value})


@pytest.mark.parametrize(
    ("variable", "driver", "expected"),
    [
        ("8.0", Driver((13, 0), (90,)), (Target(80),)),
        ("", Driver((13, 0), (86, 90)), (Target(86), Target(90))),
        ("", None, ()),
    ],
)
def test_targets_come_from_the_variable_then_the_gpus(monkeypatch, variable, driver, expected):
    monkeypatch.setattr(config_module, "find_driver", lambda: driver)
    assert Config.from_environment({"TORCH_CUDA_ARCH_LIST": variable}).targets == expected


@pytest.mark.parametrize(
    ("archs", "gpu_parts"),
    [
        ("", []),
        ("7.5", []),
        ("8.6", ["fused", "flash_sm80"]),
        ("12.0", ["fused", "flash_sm80"]),
        ("7.5 9.0", ["fused", "flash_sm80", "flash_sm90"]),
    ],
)
def test_parts_follow_the_targets(tree, archs, gpu_parts):
    assert plan(archs, tree).built_parts() == ["unfused", "flash_cpu", *gpu_parts]


def test_each_kernel_gets_the_architectures_that_it_runs_on(tree):
    units = plan("7.5 8.0 9.0", tree).units()
    codes = {
        unit.source.parent.name: [flag.split("=")[-1] for flag in unit.flags if "gencode" in flag]
        for unit in units
        if unit.is_cuda
    }
    assert codes == {
        "unfused": ["sm_75", "sm_80", "sm_90"],
        "fused": ["sm_80", "sm_90"],
        "sm80": ["sm_80", "sm_90"],
        "sm90": ["sm_90a"],
    }
    assert sum(unit.is_hopper for unit in units) == 2 * 12  # dtypes and head sizes
    assert len({unit.output for unit in units}) == len(units)


def test_cuda_objects_do_not_depend_on_python(tree):
    for unit in plan("9.0", tree).units():
        assert ("python" in f"{unit.flags} {unit.output}") == (not unit.is_cuda)


@pytest.mark.parametrize(
    ("machine", "expected"), [("x86_64", ["c", "b_avx2", "a_avx512"]), ("aarch64", ["c"])]
)
def test_newer_instructions_are_linked_last(tree, monkeypatch, machine, expected):
    monkeypatch.setattr("platform.machine", lambda: machine)
    stems = [unit.source.stem for unit in plan("9.0", tree).units()]
    assert stems[-len(expected) :] == expected


def test_amperes_code_can_be_built_for_hopper(tree):
    planner = Planner(config_for("9.0", tree, as_sm80=True), TOOLKIT)
    units = planner.units()
    codes = {flag for unit in units for flag in unit.flags if "gencode" in flag}
    assert codes == {"-gencode=arch=compute_80,code=sm_90"}
    assert "flash_sm90" not in planner.built_parts()  # which would start the kernels early
    assert not {unit.output for unit in units} & {unit.output for unit in plan("9.0", tree).units()}
    with pytest.raises(BuildError, match="TE_ATTN_BUILD_AS_SM80=1 builds for Hopper alone"):
        Config.from_environment({"TE_ATTN_BUILD_AS_SM80": "1", "TORCH_CUDA_ARCH_LIST": "8.0"})


def test_a_build_may_hold_some_of_the_kernels(tree):
    def units(*names):
        return Planner(config_for("9.0", tree, wanted_kernels=names), TOOLKIT).units()

    kept = [unit for unit in units() if "_kernels" not in unit.source.name]
    kernels = [unit.output.name for unit in units("bf16.d64") if unit not in kept]
    assert kernels == ["forward_kernels.bf16.d64.o"] * 2 and set(kept) < set(units("bf16.d64"))
    with pytest.raises(BuildError, match=r"TE_ATTN_BUILD_KERNELS holds 'd64'.* bf16\.d64"):
        units("d64")


def test_the_chosen_cudnn_headers_come_before_the_toolkits(tree):
    toolkit = TOOLKIT._replace(include_dirs=(Path("/cuda/include"),))
    units = Planner(config_for("9.0", tree), toolkit, [], [Path("/cudnn")]).units()
    (flags,) = (unit.flags for unit in units if unit.source.name == "graph.cpp")
    assert flags.index("-isystem/cudnn") < flags.index("-isystem/cuda/include")


@pytest.mark.parametrize(
    ("binary", "ptx", "cuda_version", "served"),
    [
        ([80], [], 13000, [80, 86, 89]),
        ([80], [], 13020, [80, 86, 87, 89]),
        ([86], [86], 13000, [86, 87, 89, 90, 100, 101, 103, 120]),
        ([87], [], 13020, [87]),
        ([100], [], 12080, [100, 103]),
    ],
)
def test_a_build_serves_the_gpus_that_run_its_code(monkeypatch, binary, ptx, cuda_version, served):
    build = SimpleNamespace(binary=binary, ptx=ptx, cuda_version=cuda_version, parts=["unfused"])
    monkeypatch.setattr(extension, "_C", SimpleNamespace(build=build))
    archs = (75, 80, 86, 87, 89, 90, 100, 101, 103, 120)
    assert [arch for arch in archs if extension.built_parts(arch)] == served


@pytest.mark.parametrize(
    ("report", "faults"),
    [
        (SPILL.format("forward_Plain", 0) + SPILL.format("forward_Bias", 8), 0),
        (SPILL.format("forward_Bias", 0) + SPILL.format("forward_Plain", 20), 1),
        ("ptxas info    : (C7510) Potential Performance Loss: wgmma are serialized\n", 1),
        ("ptxas info    : (C7508) 'setmaxnreg' ignored; unable to determine the count\n", 1),
    ],
)
def test_ptxas_faults(report, faults):
    assert len(find_faults(report)) == faults


def test_slow_hopper_code_is_fatal_only_with_the_tested_compiler(tree, capsys):
    planner = plan("9.0", tree)
    unit = next(unit for unit in planner.units() if unit.is_hopper)
    (tree / unit.report).parent.mkdir(parents=True)
    (tree / unit.report).write_text(SPILL.format("forward_Plain", 20))
    with pytest.raises(BuildError, match="forward_Plain spills 20 bytes"):
        check_hopper_code(planner.config, TOOLKIT, [unit])
    check_hopper_code(planner.config, TOOLKIT._replace(version=(12, 8)), [unit])
    check_hopper_code(replace(planner.config, strict=False), TOOLKIT, [unit])
    assert capsys.readouterr().err.count("warning") == 2


def test_temporary_headers_keep_one_path_until_they_change(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))

    def kept(folder, text):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "header.h").write_text(text)
        return dependencies.keep(tmp_path / folder, tmp_path)

    first = kept("temporary/1/include", "old")
    assert first.name == "include"
    assert kept("temporary/2/include", "old") == first
    assert (kept("temporary/3/include", "newer") / "header.h").read_text() == "newer"
    assert kept("lasting", "old") == tmp_path / "lasting"


def test_only_what_changed_is_compiled_again(tmp_path, capfd):
    sources = tmp_path / "a b" / "csrc/bindings"
    sources.mkdir(parents=True)
    shutil.copy(ROOT / "csrc/bindings/exports.map", sources)
    (sources / "value.h").write_text("#define VALUE 1\n")
    (sources / "user.cpp").write_text('#include "bindings/value.h"\nint user() { return VALUE; }\n')
    (sources / "other.cpp").write_text("int other() { return 0; }\n")
    config = Config(root=tmp_path / "a b")

    assert build_extension(config).is_file()
    assert "other.o" in capfd.readouterr().out
    (sources / "value.h").write_text("#define VALUE 22\n")
    build_extension(config)
    output = capfd.readouterr().out
    assert "user.o" in output and "other.o" not in output

    (sources / "value.h").write_text("#error broken\n")
    with pytest.raises(BuildError, match="compiler failed"):
        build_extension(config)


def test_the_build_does_not_import_torch():
    script = "import sys, build_support.compile; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT).returncode == 0


def test_the_extension_does_not_link_torch_or_cuda():
    from te_attn import _C

    listing = subprocess.run(["ldd", _C.__file__], capture_output=True, text=True, check=True)
    libraries = [line.split()[0] for line in listing.stdout.splitlines()]
    assert not [name for name in libraries if name.startswith(("libtorch", "libc10", "libcud"))]
    assert "unfused" in _C.build.parts
