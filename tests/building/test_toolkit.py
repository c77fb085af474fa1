"""Which nvcc and which of cuDNN's headers the build takes, on made-up machines."""

import os
import sys
import sysconfig
from pathlib import Path

import pytest

from build_support import BuildError
from build_support import toolkit as toolkit_module
from build_support.config import Config
from build_support.targets import Driver, parse_arch_list
from build_support.toolkit import WHEEL_NVCC, Toolkit, find_toolkit, nvcc_command
from build_support.wheels import cudnn_headers, missing_wheels

TOOLKIT = Toolkit(Path("/cuda/bin/nvcc"), (13, 0), frozenset({75, 80, 90}), (), ())
FAKE_NVCC = """#!/bin/sh
case "$1" in
  --version) echo "release {release}, V{release}.1" ;;
  --list-gpu-code) echo "sm_75 sm_80 sm_90" ;;
  --dryrun) ;;
  *) echo "{complaint}"; test -z "{complaint}" ;;
esac
"""


def config_for(archs, **fields):
    return Config(targets=parse_arch_list(archs), **fields)


def install_nvcc(path, release, complaint=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(FAKE_NVCC.format(release=release, complaint=complaint))
    path.chmod(0o755)
    return path


@pytest.fixture(autouse=True)
def bare_machine(tmp_path, monkeypatch):
    """Its programs are in `tmp_path`/bin, and its packages in `tmp_path`."""
    for name in ("CUDA_HOME", "CUDA_PATH", "NVCC_CCBIN"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setattr(sys, "path", [])
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(tmp_path))
    monkeypatch.setattr(os, "confstr", lambda name: "glibc 2.36")
    monkeypatch.setattr(toolkit_module, "_USUAL_NVCC", tmp_path / "cuda/bin/nvcc")


def test_wheels_are_asked_for_only_when_needed():
    assert missing_wheels(config_for(""), None) == []
    assert missing_wheels(config_for("7.5"), TOOLKIT) == []
    compiler = missing_wheels(config_for("7.5"), None)
    assert "nvidia-cuda-nvcc==13.0.88" in compiler
    wheels = missing_wheels(config_for("9.0"), TOOLKIT)
    assert "nvidia-cudnn-frontend==1.28.0" in wheels
    assert not set(wheels) & set(compiler)


def test_a_glibc_with_rsqrt_gets_a_compiler_that_knows_it(monkeypatch):
    monkeypatch.setattr(os, "confstr", lambda name: "glibc 2.43")
    wheels = missing_wheels(config_for("7.5"), None)
    assert {wheel.partition("==")[2] for wheel in wheels} == {"13.2.86"}


@pytest.mark.parametrize("toolkit", [TOOLKIT, None])
def test_a_toolkit_too_new_for_the_driver_stops_the_build(toolkit):
    config = config_for("7.5", driver=Driver((12, 8), (75,)))
    with pytest.raises(BuildError, match=r"CUDA 13\.0.*driver runs CUDA 12\.8"):
        missing_wheels(config, toolkit)
    assert missing_wheels(config, TOOLKIT._replace(version=(12, 9))) == []


@pytest.mark.parametrize("toolkit", [TOOLKIT, None])
def test_an_architecture_that_nvcc_lacks_stops_the_build(toolkit):
    with pytest.raises(BuildError, match="cannot compile for sm70"):
        missing_wheels(config_for("7.0"), toolkit)


UNFIT = pytest.mark.parametrize(
    ("release", "complaint", "reason"),
    [("12.4", "", "expected 12.8 or later"), ("13.0", "rsqrt is incompatible", "rsqrt")],
)


@UNFIT
def test_an_unfit_nvcc_on_the_path_gives_way(tmp_path, capsys, release, complaint, reason):
    install_nvcc(tmp_path / "bin/nvcc", release, complaint)
    assert find_toolkit(config_for("9.0")) is None
    assert reason in capsys.readouterr().err
    for better in (WHEEL_NVCC, "cuda/bin/nvcc", "bin/nvcc"):
        nvcc = install_nvcc(tmp_path / better, "13.0")
        assert find_toolkit(config_for("9.0")).nvcc == nvcc


@UNFIT
def test_an_unfit_cuda_home_stops_the_build(tmp_path, monkeypatch, release, complaint, reason):
    install_nvcc(tmp_path / WHEEL_NVCC, "13.0")
    install_nvcc(tmp_path / "home/bin/nvcc", release, complaint)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "home"))
    with pytest.raises(BuildError, match=reason):
        find_toolkit(config_for("9.0"))


def test_wheels_that_do_not_work_are_not_asked_for_again(tmp_path):
    install_nvcc(tmp_path / WHEEL_NVCC, "13.0", "unsupported GNU version")
    with pytest.raises(BuildError, match=r"(?s)Set CXX.*unsupported GNU version"):
        find_toolkit(config_for("9.0"))


@pytest.mark.parametrize("cxx", ["g++-13", "/usr/bin/ccache g++-13 -m64"])
def test_cxx_is_the_host_compiler_of_nvcc(monkeypatch, cxx):
    config = Config.from_environment({"CXX": cxx})
    assert nvcc_command(config, Path("nvcc")) == ["nvcc", "-ccbin=g++-13"]
    assert nvcc_command(Config(), Path("nvcc")) == ["nvcc"]
    monkeypatch.setenv("NVCC_CCBIN", "g++-12")
    assert nvcc_command(config, Path("nvcc")) == ["nvcc"]


@pytest.mark.parametrize(("minor", "is_taken"), [(18, False), (19, True), (20, True), (21, False)])
def test_only_headers_that_keep_the_tested_engines_are_taken(tmp_path, minor, is_taken):
    folder = tmp_path / "nvidia/cudnn/include"
    folder.mkdir(parents=True)
    (folder / "cudnn.h").touch()
    (folder / "cudnn_version.h").write_text(f"#define CUDNN_MAJOR 9\n#define CUDNN_MINOR {minor}")
    assert (folder in [header.folder for header in cudnn_headers(TOOLKIT)]) == is_taken
