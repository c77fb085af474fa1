"""Reads ptxas's reports for signs that a Hopper kernel will run slowly."""

from __future__ import annotations

import re

# Serialized wgmma, and registers that could not move from the producer to the consumers.
_SLOW_CODE = re.compile(r"^.*(?:Potential Performance Loss|setmaxnreg.* ignored).*$", re.MULTILINE)
_SPILLS = re.compile(r"Function properties for (\S+)\s.*?(\d+) bytes spill stores")


def find_faults(report: str) -> list[str]:
    """Only the kernels with "Plain" in their name, which have no extra feature, may not spill."""
    return _SLOW_CODE.findall(report) + [
        f"{kernel} spills {size} bytes"
        for kernel, size in _SPILLS.findall(report)
        if "Plain" in kernel and int(size)
    ]
