"""What the adapters' tests share."""

import pytest
import torch

from te_attn._backends import BACKENDS
from te_attn._ops import forms


@pytest.fixture(scope="session")
def registered():
    from te_attn.integrations.transformers import register

    register()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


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
    forms.forget()  # a call of a known form would not pass through its backend's forward

    def recording(name, forward):
        def record(problem, *rest):
            assert name != "unfused", problem
            seen.append(problem)
            return forward(problem, *rest)

        return record

    for name, backend in BACKENDS.items():
        monkeypatch.setattr(backend, "forward", recording(name, backend.forward))
    return seen
