"""`precise` and `batch_invariant` reach the backends that declare them, and no other."""

import pytest
import torch

import te_attn
from te_attn._torch.backends.unfused import UnfusedBackend
from te_attn.integrations import flash_attn_3

SWITCHES = ("precise", "batch_invariant")


class Recording(UnfusedBackend):
    name, features = "recording", te_attn.backends.Backend.features

    def forward(self, problem, inputs, outputs, out_residual=None):
        self.problem, self.received = problem, None
        super().forward(problem, inputs, outputs)
        if out_residual is not None:
            out_residual.copy_(-outputs.out)

    def backward(self, problem, inputs, outputs, dout, dlse, gradients, out_residual=None):
        self.received = out_residual is not None and torch.equal(out_residual, -outputs.out)
        for gradient in gradients[:3]:
            gradient.zero_()


@pytest.fixture
def backend():
    te_attn.backends.register(backend := Recording())
    yield backend
    te_attn.backends.unregister(backend.name)


def inputs(dtype=torch.bfloat16):
    return torch.randn(3, 5, 2, 4, 8, dtype=dtype, requires_grad=True)


@pytest.mark.parametrize("name", SWITCHES)
def test_backend_that_has_not_declared_one_refuses(backend, name, monkeypatch):
    te_attn.attention(*inputs(), backend=backend.name)
    refused = pytest.raises(te_attn.NoBackendError, match=f"does not declare the feature '{name}'")
    with refused:
        te_attn.attention(*inputs(), backend=backend.name, **{name: True})
    with refused:
        te_attn.DotProductAttention(4, 8, backend=backend.name, **{name: True})(*inputs())
    monkeypatch.setenv(f"TE_ATTN_{name.upper()}", "1")
    with refused:
        te_attn.attention(*inputs(), backend=backend.name)


@pytest.mark.parametrize("name", [*SWITCHES, "fp8"])
def test_text_is_not_taken_for_a_flag(name):
    with pytest.raises(TypeError, match=f"^{name} is 'false'"):
        te_attn.attention(*inputs(), **{name: "false"})


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_precise_saves_what_rounding_took_from_the_output(backend, compiled, dtype):
    backend.features = backend.features | {"precise"}
    module = te_attn.DotProductAttention(4, 8, precise=True)
    call = torch.compile(module, fullgraph=True, backend="aot_eager") if compiled else module
    for _ in range(2):
        call(*inputs(dtype)).sum().backward()
        assert backend.problem.precise and backend.received == (dtype == torch.bfloat16)


def test_one_split_asks_for_invariance_but_never_costs_a_call_its_backend(backend):
    backend.features = backend.features | {"batch_invariant"}
    backend.rules = (lambda p, _: "no" if p.batch_invariant and p.dtype == "float64" else None,)
    for splits, dtype, is_invariant in [
        (1, torch.bfloat16, True),
        (0, torch.bfloat16, False),
        (1, torch.float64, False),
    ]:
        flash_attn_3.flash_attn_func(*inputs(dtype), num_splits=splits)
        assert backend.problem.batch_invariant == is_invariant
