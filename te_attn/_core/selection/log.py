"""Reports a selection in the words that Transformer Engine's users search their logs for."""

from __future__ import annotations

import logging
import sys
from dataclasses import asdict

from te_attn._core.device import Device
from te_attn._core.problem import Problem
from te_attn._core.selection.selector import NoBackendError, Selection
from te_attn._version import __version__

logger = logging.getLogger("DotProductAttention")

# Each backend's name in the log, and what follows it.
_TITLES = {
    "flash": ("FlashAttention", f" ({__version__})"),
    "fused": ("FusedAttention", " (sub-backend 1)"),
    "unfused": ("UnfusedDotProductAttention", ""),
}


class _StandardError(logging.Handler):
    """Writes to whatever sys.stderr is now, unless the application has set up logging itself."""

    def emit(self, record: logging.LogRecord) -> None:
        if logger.handlers == [self] and not logging.root.handlers:
            line = f"[{record.levelname:8} | {record.name:19}]: {record.getMessage()}"
            print(line, file=sys.stderr)


_handler = _StandardError()


def set_verbosity(verbosity: int) -> None:
    """With the variables off, the logger's level is the application's to set."""
    if verbosity:
        logger.setLevel(logging.INFO if verbosity == 1 else logging.DEBUG)
        logger.addHandler(_handler)
    elif _handler in logger.handlers:
        logger.setLevel(logging.NOTSET)
        logger.removeHandler(_handler)


def log_selection(
    problem: Problem, device: Device, outcome: Selection | NoBackendError, **versions: str
) -> None:
    """The call, what each backend says of it, and the choice. `versions` names the framework."""
    if not logger.isEnabledFor(logging.INFO):
        return
    config = {
        "te_attn_version": __version__,
        **versions,
        "cudnn_version": device.cudnn_version,
        "compute_capability": str(device),
    }
    logger.debug("Running with config=%s", str(config | asdict(problem)))
    available = []
    for name, reasons in outcome.refusals.items():
        title, detail = _TITLES.get(name, (name, ""))
        for reason in reasons:
            logger.debug(
                "Disabling %s %s %s", title, "due to" if reason[-2:] == "=0" else "as", reason
            )
        available.append(f"{title}=False" if reasons else f"{title}=True{detail}")
    logger.debug("Available backends = {%s}", ", ".join(available))
    if isinstance(outcome, NoBackendError):
        logger.debug("Selected backend = NoBackend.")
        return
    title, detail = _TITLES.get(outcome.backend, (outcome.backend, ""))
    logger.debug("Selected backend = %s%s.", title, detail)
    logger.debug("Reason: %s.", outcome.reason)
    if outcome.backend == "flash":
        detail = f" (version {__version__})"
    logger.info("Running with %s backend%s", title, detail)
