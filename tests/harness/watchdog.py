"""A kernel that deadlocks cannot be interrupted, so the process says what it ran, and ends."""

import os
import threading
from contextlib import contextmanager

import torch

SECONDS = float(os.environ.get("TE_ATTN_TEST_TIMEOUT", 300))
terminal = 2  # conftest replaces it with a descriptor that pytest does not capture


def end_process(message):
    """Under xdist a new worker takes over the remaining tests."""
    test = os.environ.get("PYTEST_CURRENT_TEST", "")
    os.write(terminal, f"\n{message} in {test}\n".encode())
    os._exit(1)


def end_if_gpu_is_lost(subject):
    """After an illegal access every CUDA call fails, which would blame all the later cases."""
    if torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError as error:
            end_process(f"{str(error).splitlines()[0]} after {subject}")


@contextmanager
def watching(subject):
    timer = threading.Timer(SECONDS, end_process, [f"HANG {subject}"])
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
