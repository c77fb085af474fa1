"""Pickles name each class by its module. These are the modules that release 0.1.0 had them in."""

import sys
from importlib import import_module

_MOVED = {
    "_arguments": "_torch.arguments",
    "_arguments.scores": "_torch.arguments.scores",
    "_device": "_core.device",
    "_functional": "_torch.function",
    "_inference": "_torch.inference",
    "_inference.cache": "_torch.inference.cache",
    "_inference.params": "_torch.inference.params",
    "_module": "_torch.module",
    "_problem": "_core.problem",
    "_selection": "_core.selection",
    "_selection.record": "_torch.selection.record",
    "_selection.selector": "_core.selection.selector",
}

for _old, _new in _MOVED.items():
    sys.modules[f"te_attn.{_old}"] = import_module(f"te_attn.{_new}")
