"""The front end for PyTorch. Under a torch that is too old, its import stops here."""

import torch
from packaging.version import Version

if Version(torch.__version__).release < (2, 9):
    raise ImportError(f"te_attn needs torch 2.9 or later, and this is {torch.__version__}")
