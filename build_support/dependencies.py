"""Gives the headers and compilers of an isolated build a lasting home.

pip installs them in a new temporary folder each time, and a new path would recompile everything.
"""

from __future__ import annotations

import hashlib
import shutil
import tempfile
from pathlib import Path

from build_support.toolkit import WHEEL_NVCC, Toolkit, describe_toolkit

_UNUSED = ("*.so", "*.so.*")  # the extension links none of NVIDIA's shared libraries


def keep(folder: Path, root: Path) -> Path:
    """A copy under build/ of a temporary folder; any other folder as it is."""
    if not folder.resolve().is_relative_to(Path(tempfile.gettempdir()).resolve()):
        return folder
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    listing = repr([(str(path.relative_to(folder)), path.stat().st_size) for path in files])
    digest = hashlib.sha256(listing.encode()).hexdigest()[:12]
    # The folder keeps its name, which cuDNN's frontend relies on: it includes "../include/...".
    home = root / "build/dependencies" / digest / folder.name
    if not home.exists():
        draft = home.with_suffix(".partial")
        shutil.copytree(folder, draft, ignore=shutil.ignore_patterns(*_UNUSED), dirs_exist_ok=True)
        draft.rename(home)
    return home


def keep_toolkit(toolkit: Toolkit, root: Path) -> Toolkit:
    if not toolkit.nvcc.match(WHEEL_NVCC):
        return toolkit
    return describe_toolkit(keep(toolkit.nvcc.parent.parent, root) / "bin/nvcc")
