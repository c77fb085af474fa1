"""Where te_attn keeps files between runs."""

import os
from pathlib import Path


def cache_root() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("TE_ATTN_CACHE_DIR") or Path(base, "te_attn"))
