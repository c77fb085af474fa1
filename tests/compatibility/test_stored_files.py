"""What users stored with release 0.1.0 opens whole, and gives what it gave then.

Like the rest of this folder, it uses public names alone, so no change of the package may touch it.
"""

import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import usages
from public_interface import command_line

import te_attn

RELEASE = "0.1.0"
FOLDER = Path(__file__).parent / RELEASE
both_ways = pytest.mark.parametrize("way", ["pt", "pickle"])


def load(name, way):
    path = FOLDER / f"{name}.{way}"
    return torch.load(path, weights_only=False) if way == "pt" else pickle.loads(path.read_bytes())


def assert_as_released(results, name):
    expected = torch.load(FOLDER / "results.pt")[name]
    torch.testing.assert_close(results, expected, rtol=1e-5, atol=1e-5)


def test_a_state_dict():
    module, state = usages.make_module(), torch.load(FOLDER / "state_dict.pt")
    module.load_state_dict(state, strict=True)
    assert_as_released(usages.use_module(module), "module")
    assert list(module.state_dict()) == list(state)


@both_ways
@pytest.mark.parametrize("name", ["new_module", "called_module"])
def test_a_pickled_module(name, way):
    module = load(name, way)
    assert_as_released(usages.use_module(module), "module")
    assert module.last_selection.backend and repr(module) == repr(usages.make_module())
    assert_as_released(usages.use_module(pickle.loads(pickle.dumps(module))), "module")


def test_a_pickled_module_has_every_attribute_of_a_new_one():
    module, new = load("called_module", "pt"), usages.make_module()
    public = [name for name in vars(new) if not name.startswith("_")]
    assert [getattr(module, name) for name in public] == [getattr(new, name) for name in public]


def test_a_pickled_module_trains_compiles_and_decodes():
    module, new = load("called_module", "pt"), usages.make_module()
    new.load_state_dict(module.state_dict())
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    assert_as_released(usages.use_module(compiled), "module")

    def train_then_decode(layer):
        torch.manual_seed(0)
        trained, cache = usages.use_module(layer.train()), usages.make_cache("paged")
        cache.pre_step({"a": 3})
        return trained, layer.eval()(*usages.qkv(1, 3), inference_params=cache)

    torch.testing.assert_close(train_then_decode(module), train_then_decode(new))


@pytest.mark.parametrize("name", ["module", "masked", "packed"])
def test_an_exported_program(name):
    program = torch.export.load(FOLDER / f"{name}_program.pt2").module()
    assert_as_released(usages.use_program(name, program), f"{name}_program")


def test_importing_the_package_is_enough_to_load_a_program():
    path = FOLDER / "module_program.pt2"
    assert run_python(f"import te_attn, torch; print(torch.export.load({str(path)!r}).graph)")


@both_ways
@pytest.mark.parametrize("kind", usages.PAGING)
def test_a_cache_in_the_middle_of_decoding(kind, way):
    cache = load(f"{kind}_cache", way)
    assert cache.sequences == {"a": 8, "b": 6}
    assert_as_released(usages.use_cache(cache), f"{kind}_cache")


@both_ways
def test_a_prepared_mask(way):
    assert_as_released(usages.use_mask(load("prepared_mask", way)), "prepared_mask")


def test_benchmark_results():
    printed = command_line("bench", "--load", FOLDER / "benchmark.json")
    assert "custom" in printed and "flash" in printed


def run_python(code, **variables):
    search_path = os.pathsep.join([str(FOLDER.parent), *sys.path])
    environment = {**os.environ, "PYTHONPATH": search_path, **variables}
    return subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)


def store_tuning(root, version):
    """As that version would have on this machine, with one thread."""
    capability = torch.backends.cpu.get_cpu_capability().replace(" ", "-")
    folder = root / "tuning-v1" / f"cpu-{capability}-1threads-te_attn{version}"
    shutil.copytree(FOLDER / "tuning-v1", folder)
    return folder


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


USE_TUNING = """
import os, torch, public_interface, usages
torch.set_num_threads(1)
print(usages.tuned_selection().backend)
os.environ["TE_ATTN_AUTOTUNE"] = "1"
usages.tuned_selection()
"""


def test_tuning_is_read_by_the_version_that_wrote_it(tmp_path):
    folder = store_tuning(tmp_path, RELEASE)
    chosen = run_python(USE_TUNING, TE_ATTN_CACHE_DIR=str(tmp_path)).strip()
    assert chosen == ("unfused" if te_attn.__version__ == RELEASE else "flash")
    assert contents(folder) == contents(FOLDER / "tuning-v1")


def test_tuning_of_another_version_is_neither_read_nor_cleared(tmp_path):
    folder = store_tuning(tmp_path / "te_attn", "0.0.1")
    clear = "public_interface.command_line('tune', '--clear', '--device', 'cpu')"
    variables = {"XDG_CACHE_HOME": str(tmp_path), "TE_ATTN_CACHE_DIR": ""}
    assert run_python(USE_TUNING + clear, **variables).strip() == "flash"
    assert contents(folder) == contents(FOLDER / "tuning-v1")
