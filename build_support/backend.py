"""setuptools' build backend, asking for NVIDIA's wheels only when a build needs them."""

from __future__ import annotations

from typing import Any

from setuptools.build_meta import *  # noqa: F403

from build_support import BuildError
from build_support.config import Config
from build_support.toolkit import find_toolkit
from build_support.wheels import missing_wheels


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:  # type: ignore[no-redef]
    try:
        config = Config.from_environment()
        return missing_wheels(config, find_toolkit(config))
    except BuildError as error:
        raise SystemExit(f"te_attn cannot be built: {error}") from None


get_requires_for_build_editable = get_requires_for_build_wheel
