"""The native op library, which is the Python extension custom_ops/_native."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from paddle_fp4.core.protocols import Array

DIRECTORY = Path(__file__).resolve().parents[1] / "custom_ops"


class NativeUnavailableError(RuntimeError):
    """The native kernels can't run here. The message says why."""


def library_path(name: str) -> Path:
    return DIRECTORY / f"libpaddle_fp4_{name}.so"


@cache
def native() -> Any:
    try:
        return importlib.import_module("paddle_fp4.custom_ops._native")
    except ImportError as error:
        raise NativeUnavailableError(
            f"The op library is not built for this Python ({error}). Install the package with pip, or run "
            "`python setup.py build_ext --inplace` in its checkout."
        ) from None


def load_device(name: str, path: Path, setting: str = "") -> str:
    """Make a device library's kernels available under `name`, and return their description."""
    try:
        return str(native().load_device(name, str(path), setting))
    except RuntimeError as error:
        raise NativeUnavailableError(str(error)) from None


class NativeRunner:
    """Runs native kernels and replays programs, on any framework's tensors.

    `arrays` gives native code access to those: it is the address of a binding's `Fp4Arrays`, or an object
    with the methods that `arrays_through` in custom_ops/python/device.h lists.
    """

    native = True
    groups_experts = True  # one native call runs a program for all experts

    def __init__(self, device: str, arrays: object) -> None:
        self.device = device
        self.runner = native().Device(device, arrays)
        self.programs: dict[object, Any] = {}

    @cached_property
    def multiplies(self) -> tuple[bool, ...]:
        """The fields of `operand.TensorCoreFormats`. They are read once, since programs depend on them."""
        return native().multiplies(self.device)

    def delegates(self, op: str, inputs: Mapping[str, Array | None], options: Mapping[str, object]) -> bool:
        """Whether the framework computes this op, in place of the native kernel."""
        return False

    def run(self, op: str, inputs: Mapping[str, Array | None], **options: object) -> dict[str, Array]:
        return self.runner.run(op, dict(inputs), options)
