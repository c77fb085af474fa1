"""The public interface of whichever te_attn is imported, as plain data."""

import contextlib
import dataclasses
import importlib
import inspect
import io
import re
import runpy
import sys
from unittest import mock

import torch

import te_attn

# Each public module, and the package that it needs besides torch.
MODULES = {
    "te_attn": None,
    "te_attn.backends": None,
    "te_attn.context_parallel": None,
    "te_attn.integrations.flash_attn": None,
    "te_attn.integrations.sdpa": None,
    "te_attn.integrations.transformers": "transformers",
    "te_attn.integrations.megatron": "megatron.core",
}
COMMANDS = ["", "info", "explain", "bench", "tune"]


def describe_module(name):
    """By each public name and method: its parameters, or None if it is not called."""
    module, found = importlib.import_module(name), {}
    for public in module.__all__:
        value = getattr(module, public, None)
        found[public] = _parameters(value)
        if inspect.isclass(value):
            found |= {f"{public}.{n}": _parameters(member) for n, member in _members(value).items()}
    return found


def _members(kind):
    inherited = {*dir(torch.nn.Module), *dir(tuple), *dir(ValueError)} - {"forward"}
    names = [name for name in dir(kind) if not name.startswith("_") and name not in inherited]
    if dataclasses.is_dataclass(kind):
        names += [field.name for field in dataclasses.fields(kind)]
    return {name: getattr(kind, name, None) for name in sorted(names)}


def _parameters(value):
    """A list of "name", "name=default" and "*", as in a definition."""
    if not callable(value) or getattr(value, "__init__", None) is RuntimeError.__init__:
        return None
    parameters = inspect.signature(value).parameters.values()
    by_position = [_as_defined(each) for each in parameters if each.kind != each.KEYWORD_ONLY]
    by_keyword = [_as_defined(each) for each in parameters if each.kind == each.KEYWORD_ONLY]
    return [*by_position, "*", *by_keyword]


def _as_defined(parameter):
    """A default that is a record shows no fields, as it may gain some."""
    return re.sub(r"(=\w+)\(.+\)", r"\1()", str(parameter.replace(annotation=parameter.empty)))


def describe_attributes():
    """The public attributes of the objects that callers hold."""
    module, q = te_attn.DotProductAttention(2, 8), torch.zeros(3, 1, 2, 8)
    module(q, q, q)
    cache = te_attn.InferenceParams(1, 4, 2, 8, torch.float32, device="cpu")
    held = {
        "DotProductAttention": module,
        "last_selection": module.last_selection,
        "InferenceParams": cache,
        "NoBackendError": te_attn.NoBackendError("why"),
    }
    inherited = {*dir(torch.nn.Module()), *dir(ValueError)}
    return {
        name: [each for each in dir(value) if not each.startswith("_") and each not in inherited]
        for name, value in held.items()
    }


def command_line(*arguments):
    """What `python -m te_attn` prints. It must succeed."""
    printed = io.StringIO()
    argv = ["te_attn", *map(str, arguments)]
    with mock.patch.object(sys, "argv", argv), contextlib.redirect_stdout(printed):
        try:
            runpy.run_module("te_attn", run_name="__main__")
        except SystemExit as stop:
            assert not stop.code, printed.getvalue()
    return printed.getvalue()


def describe_command(command):
    """Its flags, and "flag choice" for each of their choices."""
    usage = command_line(*command.split(), "--help")
    words = set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", usage))
    for flag, choices in re.findall(r"(--[\w-]+)\s+\{(.*?)\}", usage):
        words |= {f"{flag} {choice}" for choice in choices.split(",")}
    return sorted(words)


def benchmark_rows():
    return sorted(
        {line.split()[0] for line in command_line("bench", "--list").splitlines() if line}
    )
