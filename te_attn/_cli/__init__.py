"""The command line: `python -m te_attn` and `te-attn`."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

from te_attn._version import __version__

_COMMANDS = {
    "info": "Show what is built, the devices, and the variables that are set.",
    "explain": "Say which backend a call would get, why, and what would unlock the others.",
    "bench": "Check and time the backends against other attention implementations.",
    "tune": "Time the backends on this machine, and keep the results for the selector.",
    "precision": "Compare the errors of the backends and their peers on a pretrained model.",
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="te-attn", description="Inspect and measure te_attn's attention backends."
    )
    parser.add_argument("--version", action="version", version=f"te_attn {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    argv = list(sys.argv[1:] if argv is None else argv)
    parsers = {
        name: commands.add_parser(name, help=summary, description=summary)
        for name, summary in _COMMANDS.items()
    }
    # Only the chosen command is imported, as `explain --arch` runs without torch.
    name = parser.parse_known_args(argv[:1])[0].command
    try:
        command = import_module(f"te_attn._cli.{name}")
        command.add_arguments(parsers[name])
        return command.run(parser.parse_args(argv, argparse.Namespace(argv=argv)))
    except _user_errors() as error:
        parser.exit(2, f"te-attn {name}: error: {error}\n")
    except KeyboardInterrupt:
        return 130


def _user_errors() -> tuple[type[Exception], ...]:
    torch = sys.modules.get("torch")
    return ValueError, OSError, ImportError if torch is None else torch.OutOfMemoryError
