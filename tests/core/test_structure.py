"""The promises of docs/architecture.md about what depends on what."""

import ast
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import te_attn

PACKAGE = Path(te_attn.__file__).parent
WITHOUT_TORCH = "import sys; sys.modules['torch'] = sys.modules['jax'] = None\n"


def python(script, *arguments, folder=PACKAGE.parent, given=b""):
    command = [sys.executable, "-c", script, *arguments]
    done = subprocess.run(command, cwd=folder, input=given, capture_output=True)
    return done.returncode, (done.stdout + done.stderr).decode()


def test_the_core_imports_no_framework():
    script = """
import importlib, pkgutil, te_attn._core
for module in pkgutil.walk_packages(te_attn._core.__path__, "te_attn._core."):
    print(importlib.import_module(module.name).__name__)
"""
    status, output = python(WITHOUT_TORCH + script)
    assert status == 0 and "te_attn._core.selection.selector" in output, output


def test_explain_runs_without_torch_and_the_rest_says_that_it_needs_it():
    command = WITHOUT_TORCH + "import runpy; runpy.run_module('te_attn', run_name='__main__')"
    status, output = python(command, "explain", "--arch", "sm86")
    assert status == 0 and "flash    selected" in output, output
    status, output = python(command, "info")
    assert status == 2 and "torch" in output and "Traceback" not in output, output
    _, output = python(WITHOUT_TORCH + "from te_attn import DotProductAttention")
    assert "te_attn.DotProductAttention needs torch" in output, output


def private_names_of_torch(path):
    def is_private(name):
        return name.startswith("_") and not name.startswith("__")

    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{each.name}" for each in node.names]
        elif isinstance(node, ast.Import):
            names = [each.name for each in node.names]
        else:
            names = [ast.unparse(node)] if isinstance(node, ast.Attribute) else []
        for first, *rest in (name.split(".") for name in names):
            is_torch = first in ("torch", "Tensor", "forward_ad") and any(map(is_private, rest))
            if is_torch or {"_version", "_is_zerotensor"} & set(rest[-1:]):
                yield ".".join((first, *rest))


def test_one_file_uses_the_private_names_of_torch():
    users = [path for path in PACKAGE.rglob("*.py") if any(private_names_of_torch(path))]
    assert users == [PACKAGE / "_torch/internals.py"]


@pytest.mark.parametrize(
    "name", ["_selection.record\nRecord", "_inference.params\nInferenceParams"]
)
def test_a_released_pickle_loads_before_the_package_is_imported(name):
    given = pickle.GLOBAL + f"te_attn.{name}\n".encode() + pickle.STOP
    status, output = python("import pickle, sys; print(pickle.load(sys.stdin.buffer))", given=given)
    assert status == 0 and name.split()[1] in output, output


# Each line is added after the last one that holds the text.
NEW_TENSOR = {
    "_core/operands.py": {
        "Annotated[Tensor": '    gate: Annotated[Tensor, Operand(1, "statistic", gradient=True, feature="gate")] = None',  # noqa: E501
    },
    "_torch/arguments/call.py": {
        "softmax_offset: Any": "    gate: Any = None,",
        "page_table=page_table": "        gate=gate,",
    },
    "_torch/function.py": {
        "backend: str | None": "    gate: Tensor | None = None,",
        '"softmax_offset": ': '        "gate": gate,',
    },
    "_torch/module.py": {
        "thd_attention_policy_dispatch: str": "        gate: Tensor | None = None,",
        '"softmax_offset": ': '            "gate": gate,',
    },
}
USES_NEW_TENSOR = """
import pytest, torch, te_attn
from te_attn._torch.backends import UnfusedBackend

class Gated(UnfusedBackend):
    name, features = "gated", UnfusedBackend.features | {"gate"}

    def forward(self, problem, inputs, outputs, gate=None):
        super().forward(problem, inputs, outputs)
        if gate is not None:
            outputs.out.mul_(gate[:, None])

    def backward(self, problem, inputs, outputs, dout, dlse, gradients, gate, dgate):
        plain = outputs._replace(out=outputs.out / gate[:, None])
        dgate.copy_((dout * plain.out).sum((0, 1, 3)))
        super().backward(problem, inputs, plain, dout * gate[:, None], dlse, gradients)

qkv, gate = torch.randn(3, 5, 2, 4, 8, requires_grad=True), (torch.rand(4) + 1).half()
module = te_attn.DotProductAttention(4, 8)
out = module(*qkv) * gate.requires_grad_().float().repeat_interleave(8)
expected = out, torch.autograd.grad(out.square().sum(), (qkv, gate))
with pytest.raises(te_attn.NoBackendError, match="does not declare the feature 'gate'"):
    module(*qkv, gate=gate)
te_attn.backends.register(Gated())
compiled = torch.compile(module, backend="aot_eager", fullgraph=True)
for attend in (module, module, te_attn.attention, compiled):
    out = attend(*qkv, gate=gate)
    got = out, torch.autograd.grad(out.square().sum(), (qkv, gate))
    torch.testing.assert_close(got, expected, rtol=1e-3, atol=1e-4)
compiled(*qkv)
print("gated in", te_attn.__file__)
"""


def test_a_new_tensor_with_a_gradient_takes_four_files(tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "te_attn", ignore=shutil.ignore_patterns("__pycache__"))
    for name, additions in NEW_TENSOR.items():
        lines = (path := tmp_path / "te_attn" / name).read_text().splitlines()
        for text, line in additions.items():
            lines.insert(max(at for at, old in enumerate(lines) if text in old) + 1, line)
        path.write_text("\n".join(lines))
    status, output = python(USES_NEW_TENSOR, folder=tmp_path)
    assert status == 0 and f"gated in {tmp_path}" in output, output
