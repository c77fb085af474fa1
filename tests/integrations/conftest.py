"""What the adapters' tests share."""

import pytest
import torch

from harness.intercept import before_pass


@pytest.fixture(scope="session")
def registered():
    from te_attn.integrations.transformers import register

    register()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def fresh_compiler():
    """Every model of transformers enters through one decorator, whose recompilations add up."""
    torch.compiler.reset()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def dtype(device):
    return torch.float32 if device == "cpu" else torch.bfloat16


@pytest.fixture
def assert_near(dtype):
    """Compares by the norm of the error, relative to that of the expected tensor."""
    tolerance = 2e-5 if dtype == torch.float32 else 2e-2

    def compare(actual, expected):
        assert actual.shape == expected.shape
        error = (actual.double() - expected.double()).norm()
        assert error <= tolerance * expected.double().norm()

    return compare


@pytest.fixture
def problems(monkeypatch):
    """Every problem that a backend runs forward. None may fall to unfused."""
    seen = []
    for name in ("flash", "fused"):
        before_pass(monkeypatch, name, "forward", seen.append)
    before_pass(monkeypatch, "unfused", "forward", lambda problem: pytest.fail(f"slow: {problem}"))
    return seen


@pytest.fixture
def randn(device, dtype):
    return lambda *shape: torch.randn(shape, device=device, dtype=dtype)
