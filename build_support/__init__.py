"""Compiles te_attn's extension. Nothing here imports torch."""

from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


class BuildError(Exception):
    """The build cannot go on; the message tells the user what to do."""
