"""Builds te_attn._C with ninja. docs/building.md lists the variables that steer it."""

import shutil
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

from build_support import BuildError
from build_support.compile import build_extension
from build_support.config import Config


class BuildWithNinja(build_ext):
    def build_extension(self, ext: Extension) -> None:
        try:
            library = build_extension(Config.from_environment())
        except BuildError as error:
            raise SystemExit(f"te_attn cannot be built: {error}") from None
        destination = Path(self.get_ext_fullpath(ext.name))
        destination.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(library, destination)


setup(ext_modules=[Extension("te_attn._C", sources=[])], cmdclass={"build_ext": BuildWithNinja})
