"""What a case runs on: a backend, a device, and the switches that choose flash's kernels."""

import os
from contextlib import contextmanager
from dataclasses import dataclass, field
from unittest import mock

import pytest
import torch

import te_attn
from te_attn._torch.devices import describe


@dataclass(frozen=True)
class Target:
    name: str
    device: str
    backend: str | None  # None leaves the choice to the selector
    part: str  # of the extension, without which there is nothing to test
    variables: dict = field(default_factory=dict)

    @property
    def is_gpu(self):
        return self.device == "cuda"

    def param(self, *values, suffix=""):
        marks = [pytest.mark.gpu] if self.is_gpu else []
        return pytest.param(self, *values, id=self.name + suffix, marks=marks)

    def require(self):
        if self.is_gpu and not torch.cuda.is_available():
            pytest.skip("needs a GPU")
        if self.part not in describe(torch.empty(0, device=self.device).device).built:
            pytest.skip(f"this build has no {self.part} for this device")

    @contextmanager
    def active(self, deterministic=False, backward=""):
        self.require()
        variables = {**self.variables, "NVTE_ALLOW_NONDETERMINISTIC_ALGO": str(1 - deterministic)}
        if backward:
            variables["TE_ATTN_FLASH_BACKWARD"] = backward
        with mock.patch.dict(os.environ, variables):
            if self.backend is None:
                yield
            else:
                with te_attn.use_backend(self.backend):
                    yield


def _sm80(name, **variables):
    return Target(
        name, "cuda", "flash", "flash_sm80", {"TE_ATTN_FLASH_FAMILY": "sm80", **variables}
    )


UNFUSED_CPU = Target("unfused_cpu", "cpu", "unfused", "unfused")
FLASH_CPU = Target("flash_cpu", "cpu", "flash", "flash_cpu")
AUTO_CPU = Target("auto_cpu", "cpu", None, "unfused")
UNFUSED_GPU = Target("unfused_gpu", "cuda", "unfused", "unfused")
FUSED = Target("fused_gpu", "cuda", "fused", "fused")
AUTO_GPU = Target("auto_gpu", "cuda", None, "unfused")
FLASH_GPU = Target("flash_gpu", "cuda", "flash", "flash_sm80")  # in whichever family it chooses
SM90 = Target("flash_sm90", "cuda", "flash", "flash_sm90", {"TE_ATTN_FLASH_FAMILY": "sm90"})
SM80 = _sm80("flash_sm80_full")
SM80_SMALL = [_sm80(f"flash_sm80_{kb}kb", TE_ATTN_FLASH_SHARED_KB=str(kb)) for kb in (99, 163)]

FLASH_FAMILIES = [SM90, SM80]
OWN_BACKENDS = [UNFUSED_CPU, FLASH_CPU, UNFUSED_GPU, *FLASH_FAMILIES]
BACKENDS = [*OWN_BACKENDS, FUSED]
EVERY_CHOICE = [*BACKENDS, AUTO_CPU, AUTO_GPU]


def on(targets):
    """Parametrises a test's `target`."""
    return pytest.mark.parametrize("target", [target.param() for target in targets])
