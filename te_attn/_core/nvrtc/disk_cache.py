"""Compiled kernels on disk, each in a file named for everything that went into it.

A file is the SHA-256 of the rest, the kernel's symbol, a newline and the cubin. It is written
under another name and then renamed, so no process sees half of one.
"""

from __future__ import annotations

import fcntl
import hashlib
import logging
import os
import stat
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from te_attn._core.cache_root import cache_root
from te_attn._core.nvrtc.compiler import Binary

_FORMAT = 1
_CHECKSUM_BYTES = 32
_logger = logging.getLogger("DotProductAttention")


@contextmanager
def turn_to_compile(key: str) -> Iterator[None]:
    """Lets one process compile while the others wait. Where locks fail, they all compile."""
    with ExitStack() as held:
        with suppress(OSError):
            lock = held.enter_context((_private_folder() / f"{key}.lock").open("w"))
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def load(key: str) -> Binary | None:
    """None if it is missing or damaged."""
    try:
        stored = (_private_folder() / key).read_bytes()
    except OSError:
        return None
    checksum, content = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    if hashlib.sha256(content).digest() != checksum:
        return None
    symbol, _, cubin = content.partition(b"\n")
    return Binary(symbol.decode(), cubin)


def store(key: str, binary: Binary) -> None:
    content = binary.symbol.encode() + b"\n" + binary.cubin
    try:
        folder = _private_folder()
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            unfinished = Path(scratch, key)
            unfinished.write_bytes(hashlib.sha256(content).digest() + content)
            unfinished.replace(folder / key)
    except OSError as error:
        _logger.warning("te_attn cannot keep a compiled kernel for later runs: %s", error)


def _private_folder() -> Path:
    """Its files are run as code, so no other user may be able to write them."""
    folder = cache_root() / f"kernels-v{_FORMAT}-user{os.geteuid()}"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.stat()
    if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise PermissionError(f"other users can write to {folder}")
    return folder
