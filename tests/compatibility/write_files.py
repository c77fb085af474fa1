"""Stores what users of a release may have stored, and its public interface, beside this script.

Run it with that release on the path, and the oldest torch that it supports, as later ones read
that torch's files. The integrations' packages must be installed. Never rewrite a release's folder.

    PYTHONPATH=path/to/release python tests/compatibility/write_files.py
"""

import json
import os
import pickle
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import public_interface
import torch
import usages

import te_attn

FOLDER = Path(__file__).resolve().parent / te_attn.__version__


def save_both_ways(value, name):
    """torch.save keeps tensors that share memory together, and pickle does not."""
    torch.save(value, FOLDER / f"{name}.pt")
    (FOLDER / f"{name}.pickle").write_bytes(pickle.dumps(value))


def write_modules():
    module = usages.make_module()
    module.softmax_offset.data = usages.values(usages.HEADS)
    torch.save(module.state_dict(), FOLDER / "state_dict.pt")
    save_both_ways(module, "new_module")
    results = {"module": usages.use_module(module)}
    save_both_ways(module, "called_module")
    programs = {"module": module, "masked": usages.Masked(), "packed": usages.Packed()}
    for name, program in programs.items():
        inputs = usages.program_inputs(name)
        if name == "masked":
            inputs[0].requires_grad_()
        exported = torch.export.export(program, inputs)
        for node in exported.graph.nodes:
            node.meta.pop("stack_trace", None)  # it names this machine's folders
        torch.export.save(exported, FOLDER / f"{name}_program.pt2")
        results[f"{name}_program"] = usages.use_program(name, program)
    return results


def write_caches():
    results = {}
    for kind in usages.PAGING:
        cache = usages.make_cache(kind)
        usages.decode(cache, [{"a": 7, "b": 5}, {"a": 1, "b": 1}])
        save_both_ways(cache, f"{kind}_cache")
        results[f"{kind}_cache"] = usages.use_cache(cache)
    return results


def write_mask():
    mask = te_attn.prepare_mask(usages.hidden())
    save_both_ways(mask, "prepared_mask")
    return {"prepared_mask": usages.use_mask(mask)}


def write_tuning():
    """The timings are edited so that unfused wins, as it never does untuned."""
    with tempfile.TemporaryDirectory() as root:
        with mock.patch.dict(os.environ, TE_ATTN_CACHE_DIR=root, TE_ATTN_AUTOTUNE="1"):
            usages.tuned_selection()
        (path,) = Path(root).glob("*/*/*.json")
        record = json.loads(path.read_text())
        record["microseconds"]["unfused"] = record["microseconds"]["flash"] / 2
        path.write_text(json.dumps(record) + "\n")
        shutil.copytree(path.parent, FOLDER / path.parent.parent.name)


def write_benchmark():
    shape = ["--seq-len", 16, "--heads", 2, "--head-dim", 8, "--device", "cpu"]
    public_interface.command_line("bench", *shape, "--json", "benchmark.json")


def write_interface():
    interface = {
        "modules": {n: public_interface.describe_module(n) for n in public_interface.MODULES},
        "attributes": public_interface.describe_attributes(),
        "commands": {n: public_interface.describe_command(n) for n in public_interface.COMMANDS},
        "benchmark_rows": public_interface.benchmark_rows(),
    }
    (FOLDER / "interface.json").write_text(as_lines(interface) + "\n")


def as_lines(value, indent=""):
    """JSON with each list on one line."""
    if not isinstance(value, dict):
        return json.dumps(value)
    inner = indent + "  "
    lines = (f"{inner}{json.dumps(key)}: {as_lines(item, inner)}" for key, item in value.items())
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"


if __name__ == "__main__":
    FOLDER.mkdir()
    os.chdir(FOLDER)  # the benchmark records its command
    torch.save(write_modules() | write_caches() | write_mask(), FOLDER / "results.pt")
    write_tuning()
    write_benchmark()
    write_interface()
