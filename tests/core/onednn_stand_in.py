"""Loads the CPU kernels on onednn_stand_in.cc, so that any x86 CPU runs their bf16 and VNNI paths."""

import ctypes
import os
import shlex
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import pytest

from harness.numpy_ops import NumpyOps
from paddle_fp4.core import devices
from paddle_fp4.core.library import library_path, load_device


@cache
def _build() -> tuple[tempfile.TemporaryDirectory, ctypes.CDLL]:
    folder, onednn = tempfile.TemporaryDirectory(), Path(devices.find_onednn())
    source, path = Path(__file__).with_suffix(".cc"), f"{folder.name}/libonednn_stand_in.so"
    compiler = [*shlex.split(os.environ.get("CXX", "c++")), "-std=c++17", "-O1", "-shared", "-fPIC"]
    link = ["-Wl,--no-as-needed", onednn, f"-Wl,-rpath,{onednn.parent}", "-ldl"]
    subprocess.run([*compiler, source, *link, "-o", path], check=True)
    return folder, ctypes.CDLL(path)


class StandIn:
    """A device. The library has the `fault` while it loads: "wrong", "reference" or "unimplemented"."""

    def __init__(self, fault=""):
        if "avx2" not in devices.supported_instruction_sets():
            pytest.skip("this CPU has no avx2")
        _, self._library = _build()
        name, kernels = f"stand-in-{fault}", library_path(f"cpu_{devices.supported_instruction_sets()[-1]}")
        setting = (ctypes.c_char * 32).in_dll(self._library, "fault")
        setting.value = fault.encode()
        self.description = load_device(name, kernels, self._library._name)
        setting.value = b""
        self.ops = NumpyOps(name)

    def products(self, dtype):
        """Return how many "bf16" or "int8" products the library has run."""
        return ctypes.c_int.in_dll(self._library, f"{dtype}_products").value


load_stand_in = cache(StandIn)
