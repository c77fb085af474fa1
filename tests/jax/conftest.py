"""JAX's set-up for these tests. All but test_reference.py also run where there is no torch."""

import os
from importlib.util import find_spec

import pytest

if not find_spec("jax") or not find_spec("flax"):
    collect_ignore_glob = ["test_*.py"]
else:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the GPU is shared with torch
    # Tuning the references' products would take most of the GPU tests' time.
    os.environ.setdefault("XLA_FLAGS", "--xla_gpu_autotune_level=0")
    import jax

    jax.config.update("jax_num_cpu_devices", 4)


@pytest.fixture(autouse=True)
def _on_the_marked_platform(request):
    try:
        device = jax.devices("cuda" if request.node.get_closest_marker("gpu") else "cpu")[0]
    except RuntimeError:
        pytest.skip("needs JAX for a GPU")
    with jax.default_device(device):
        yield


@pytest.fixture
def backends(monkeypatch):
    """Lists the backend of each pass that is lowered."""
    from te_attn.jax import _device_pass

    chosen, choose = [], _device_pass.choose

    def record(*arguments):
        chosen.append(choose(*arguments))
        return chosen[-1]

    jax.clear_caches()
    monkeypatch.setattr(_device_pass, "choose", record)
    return chosen
