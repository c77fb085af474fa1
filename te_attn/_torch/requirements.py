"""Stops the import, with a plain message, under a torch that is too old."""

import torch
from packaging.version import Version

if Version(torch.__version__).release < (2, 9):
    raise ImportError(f"te_attn needs torch 2.9 or later, and this is {torch.__version__}")
