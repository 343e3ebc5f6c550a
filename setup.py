"""Hooks the native build into setuptools. The metadata is in pyproject.toml."""

import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

sys.path.insert(0, str(Path(__file__).resolve().parent))
import native_build


class BuildNative(build_ext):
    def run(self) -> None:
        in_place = self.inplace or self.editable_mode
        destination = native_build.SOURCES if in_place else Path(self.build_lib, "paddle_fp4", "custom_ops")
        native_build.build(Path("build", "native"), destination)

    def get_outputs(self) -> list[str]:
        return []

    def get_output_mapping(self) -> dict[str, str]:
        return {}


setup(
    ext_modules=[Extension("paddle_fp4.custom_ops._native", sources=[])],
    cmdclass={"build_ext": BuildNative},
)
