"""Puts the kernels' source into the extension, for NVRTC, so that the two cannot drift apart."""

from __future__ import annotations

from pathlib import Path

_STAND_INS = "flash/nvrtc"


def write_kernel_headers(root: Path, folder: Path) -> None:
    """Writes the initialiser of a C++ map from each header's name to its text."""
    csrc = root / "csrc"
    own = [*csrc.glob("common/*.h"), *csrc.glob("flash/**/*.cuh"), *csrc.glob("flash/**/*.h")]
    headers = {str(path.relative_to(csrc)): path for path in own if path.parent.name != "cpu"}
    headers |= {path.name: path for path in csrc.glob(f"{_STAND_INS}/*")}
    text = "".join(
        f'{{"{name}", R"header({path.read_text("utf-8")})header"}},\n'
        for name, path in sorted(headers.items())
    )
    target = root / folder / "kernel_headers.inc"
    if not target.exists() or target.read_text("utf-8") != text:
        target.write_text(text, "utf-8")
