"""Real processes, joined on loopback, that run one task after another."""

import multiprocessing
import os
import tempfile
import traceback
from datetime import timedelta
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist

from harness import watchdog

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch", "te_attn", "pytest"])

_NCCL_SECONDS = 60  # for a task, and the ranks' start before it
_NCCL_ON_LOOPBACK = {
    "NCCL_NET": "Socket",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_RAS_ENABLE": "0",
}


class Ranks:
    """They start at the first task, and again after one that failed, unless it hung.

    They use gloo. With `nccl`, the tensors of the GPU that they share go by NCCL instead.
    """

    def __init__(self, size, nccl=False):
        self.size, self.nccl, self.processes, self.pipes = size, nccl, [], []
        self.seconds = min(watchdog.SECONDS, _NCCL_SECONDS) if nccl else watchdog.SECONDS
        self.has_hung = False

    def run(self, task, *arguments, may_die=()):
        """What `task(*arguments)` returns on each rank."""
        assert not self.has_hung, "these ranks hung in an earlier test"
        if not self.processes:
            self._start()
        for pipe in self.pipes:
            pipe.send((task, arguments))
        try:
            results = self._collect(may_die)
        except BaseException:
            self.close()
            raise
        if may_die:
            self.close()
        return [results[rank] for rank in sorted(results)]

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        if self.processes:
            self.folder.cleanup()
        self.processes, self.pipes = [], []

    def _start(self):
        self.folder = tempfile.TemporaryDirectory()
        for rank in range(self.size):
            ours, theirs = _context.Pipe()
            arguments = (rank, self.size, f"{self.folder.name}/store", self.nccl, theirs)
            self.processes.append(_context.Process(target=_serve, args=arguments, daemon=True))
            self.processes[-1].start()
            theirs.close()
            self.pipes.append(ours)

    def _collect(self, may_die):
        waiting = {pipe: rank for rank, pipe in enumerate(self.pipes) if rank not in may_die}
        results = {}
        while waiting:
            ready = wait(list(waiting), self.seconds)
            self.has_hung = not ready
            assert ready, f"ranks {list(waiting.values())} did not answer"
            for pipe in ready:
                rank = waiting.pop(pipe)
                error, results[rank] = pipe.recv()
                if error:
                    pytest.fail(f"rank {rank}: {error}", pytrace=False)
        return results


def _serve(rank, size, path, nccl, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    if nccl:  # it refuses two ranks on one GPU, unless it takes them to be on different hosts
        os.environ.update(_NCCL_ON_LOOPBACK, NCCL_HOSTID=f"rank{rank}")
        torch.cuda.set_device(0)
    backend = "cpu:gloo,cuda:nccl" if nccl else "gloo"
    timeout = timedelta(seconds=watchdog.SECONDS)
    store = dist.FileStore(path, size)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
    while True:
        task, arguments = pipe.recv()
        try:
            pipe.send((None, task(*arguments)))
        except BaseException:
            pipe.send((traceback.format_exc(), None))
