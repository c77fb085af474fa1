"""Makes uninitialised memory read as NaN, so that a result left unwritten cannot pass."""

import ctypes
from contextlib import contextmanager

import torch

MIB = 2**20
M_PERTURB = -6  # glibc's malloc fills new memory with the complement of this option's low byte


@contextmanager
def poisoned_memory(device):
    if torch.device(device).type == "cuda":
        _poison_cuda_cache()
        yield
        return
    set_option = getattr(ctypes.CDLL(None), "mallopt", lambda option, value: 0)
    set_option(M_PERTURB, 0x100)
    try:
        yield
    finally:
        set_option(M_PERTURB, 0)


def _poison_cuda_cache():
    def allocate(sizes):
        return [torch.empty(size, dtype=torch.uint8, device="cuda") for size in sizes]

    # Both of the allocator's pools get room to spare, so that a call takes no fresh memory.
    allocate([128 * MIB] + [MIB] * 8)
    sizes = []
    for segment in torch.cuda.memory_snapshot():
        for size in (block["size"] for block in segment["blocks"] if block["state"] == "inactive"):
            is_split = segment["segment_type"] == "small" and size > MIB
            sizes += [MIB, size - MIB] if is_split else [size]  # the small pool serves up to 1 MiB
    for block in allocate(sorted(sizes, reverse=True)):
        block.fill_(0xFF)
