"""The devices under test: the emulator, and a GPU if there is one."""

import os
import re
import shutil
import subprocess
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock

from harness.guarded import SANITIZED, GuardedOps
from harness.numpy_ops import NumpyOps, numpy_dtype
from paddle_fp4.core.library import load_device

ROOT = Path(__file__).resolve().parents[2]


class EmulatorOps(GuardedOps, NumpyOps):
    def __init__(self):
        super().__init__("emulator")
        self.has_fp8_sums = "FP8 GEMM" in load_device("emulator", build_emulator())

    def new_bytes(self, count):
        return np.empty(count, np.uint8)

    def view(self, array, dtype):
        return array.view(numpy_dtype(dtype))

    def to_device(self, array):
        return array

    def download(self, array):
        return array


def skip_without_gpu():
    """Return torch. With REQUIRE_GPU=1 a missing GPU is a failure, so that a check can't pass by skipping."""
    give_up = pytest.fail if os.environ.get("REQUIRE_GPU") == "1" else pytest.skip
    try:
        import torch
    except ImportError:
        give_up("needs a GPU, and torch to hold its buffers")
    if not torch.cuda.is_available():
        give_up("needs a GPU")
    return torch


@cache
def build_emulator():
    home = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    nvcc = shutil.which("nvcc") or shutil.which("nvcc", path=f"{home}/bin")
    if not nvcc or not shutil.which("make"):
        pytest.skip("the emulator needs make and the CUDA toolkit's headers")
    # nvcc may be a wrapper script, so only it knows where its headers are.
    plan = subprocess.run([nvcc, "--dryrun", "-E", "none.cu"], capture_output=True, text=True, check=True)
    headers = re.search(r'INCLUDES="-I([^"]+)"', plan.stderr)[1]
    source = ROOT / "tests/gpu/emulator"
    out = ROOT / "build" / ("emulator-asan" if SANITIZED else "emulator")
    out.mkdir(parents=True, exist_ok=True)
    jobs = os.environ.get("MAX_JOBS") or len(os.sched_getaffinity(0))
    command = [
        "make",
        f"-sj{jobs}",
        f"CUDA_INCLUDE={headers}",
        f"OUT={os.path.relpath(out, source)}",
        f"ASAN={'1' if SANITIZED else ''}",
    ]
    with FileLock(out / "lock"):
        subprocess.run(command, cwd=source, env=os.environ | {"LD_PRELOAD": ""}, check=True)
    return out / "emulator.so"
