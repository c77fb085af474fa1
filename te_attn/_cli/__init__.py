"""The command line: `python -m te_attn` and `te-attn`."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

import torch

from te_attn._cli import bench, explain, info, tune
from te_attn._version import __version__

_COMMANDS = {"info": info, "explain": explain, "bench": bench, "tune": tune}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="te-attn", description="Inspect and measure te_attn's attention backends."
    )
    parser.add_argument("--version", action="version", version=f"te_attn {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        summary = module.__doc__
        module.add_arguments(commands.add_parser(name, help=summary, description=summary))
    argv = list(sys.argv[1:] if argv is None else argv)
    arguments = parser.parse_args(argv, argparse.Namespace(argv=argv))
    try:
        return _COMMANDS[arguments.command].run(arguments)
    except (ValueError, OSError, torch.OutOfMemoryError) as error:
        parser.exit(2, f"te-attn {arguments.command}: error: {error}\n")
    except KeyboardInterrupt:
        return 130
