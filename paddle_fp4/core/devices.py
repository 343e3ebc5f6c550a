"""Finds and loads the kernels for this machine's CPU and GPU."""

from __future__ import annotations

import importlib.util
import os
from functools import cache
from pathlib import Path

from paddle_fp4.config.errors import check_choice
from paddle_fp4.core.library import NativeUnavailableError, library_path, load_device, native

INSTRUCTION_SETS = ("baseline", "avx2", "avx512")


def supported_instruction_sets() -> tuple[str, ...]:
    return INSTRUCTION_SETS[: native().cpu_level() + 1]


def find_onednn() -> str:
    """Return the path of the oneDNN that Paddle's wheel ships, or "" if there is none."""
    paddle = importlib.util.find_spec("paddle")
    folders = paddle.submodule_search_locations if paddle else None
    return next((str(path) for folder in folders or () for path in Path(folder).glob("libs/libdnnl.so*")), "")


def find_cublaslt() -> str:
    """Return the path of the newest cuBLASLt from NVIDIA's wheels, which no library path holds, or ""."""
    nvidia = importlib.util.find_spec("nvidia")
    folders = nvidia.submodule_search_locations if nvidia else None
    found = (path for folder in folders or () for path in Path(folder).glob("*/lib/libcublasLt.so.*"))
    return str(max(found, key=lambda path: path.name, default=""))


@cache
def load_cpu() -> str:
    """Load the device "cpu" with the widest instruction set that this CPU has, and describe it."""
    supported = supported_instruction_sets()
    chosen = os.environ.get("PADDLE_FP4_CPU") or supported[-1]
    check_choice("PADDLE_FP4_CPU", chosen, supported, " on this CPU")
    return load_device("cpu", library_path(f"cpu_{chosen}"), find_onednn())


@cache
def load_cuda() -> str:
    """Load the device "cuda", and describe it."""
    if not library_path("cuda").exists():
        raise NativeUnavailableError(
            "The CUDA kernels were not built. Install the package again with nvcc on the PATH."
        )
    return load_device("cuda", library_path("cuda"), find_cublaslt())
