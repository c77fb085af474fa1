"""What every test shares: the `gpu` marker, hypothesis's settings and the care of the GPU."""

import fcntl
import os
import sys

import pytest
import torch
from hypothesis import HealthCheck, settings

from harness import watchdog
from te_attn._torch.op import cache

settings.register_profile(
    "te_attn",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.data_too_large],
)
settings.load_profile("te_attn")

# Megatron-Core 0.16 cannot be imported without this function, which torch 2.16 removed.
if not hasattr(torch.jit, "script"):
    sys.modules["megatron"] = None


def pytest_configure(config):
    watchdog.terminal = os.dup(sys.__stderr__.fileno())
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("timing") and "PYTEST_XDIST_WORKER" in os.environ:
        pytest.skip("needs the GPU to itself")


def pytest_runtest_teardown(item):
    if "PYTEST_XDIST_WORKER" in os.environ:
        watchdog.end_if_gpu_is_lost("the test")


@pytest.fixture(autouse=True)
def _no_plan_outlives_its_test():
    yield
    cache.entries.clear()


@pytest.fixture
def much_gpu_memory(tmp_path_factory):
    """Tests that take many GiB run one at a time, and give the memory back."""
    with open(tmp_path_factory.getbasetemp().parent / "gpu-memory.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
        torch.cuda.empty_cache()
