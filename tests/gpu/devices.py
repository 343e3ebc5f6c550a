"""The devices under test. Their buffers start as garbage, between margins that kernels must not touch."""

import math
import os
import re
import shutil
import subprocess
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock

from paddle_fp4.core.library import BufferOps, load_device
from tests.numpy_ops import NumpyOps, numpy_dtype

ROOT = Path(__file__).resolve().parents[2]
# Under AddressSanitizer or compute-sanitizer, margins and fills would hide what those look for.
SANITIZED = os.environ.get("SANITIZED") == "1"
MARGIN = 0 if SANITIZED else 256
# A huge value in each float type, so that a stray read shows too.
GARBAGE = 0x7B


class GuardedOps(BufferOps):
    """Subclasses give `new_bytes`, `view`, `to_device` and `download`."""

    misaligned = False  # start inputs and outputs one element past an aligned address
    has_fp8_sums = False  # FP8 products are added with less than fp32's precision

    def __init__(self, device):
        super().__init__(device)
        self.margins = []

    def empty(self, shape, dtype):
        item = numpy_dtype(dtype).itemsize
        is_scratch = dtype == "uint8" and len(shape) == 1
        start = MARGIN + item * (self.misaligned and not is_scratch)
        end = start + item * math.prod(shape)
        whole = self.new_bytes(end + MARGIN)
        if not SANITIZED:
            whole[:] = GARBAGE
            self.margins += [whole[:start], whole[end:]]
        return self.view(whole[start:end], dtype).reshape(shape)

    def upload(self, array):
        placed = self.empty(list(array.shape), array.dtype.name)
        if array.size:
            data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
            self.view(placed.reshape(-1), "uint8")[:] = self.to_device(data)
        return placed

    def check_margins(self):
        margins, self.margins = self.margins, []
        assert all(bool((margin == GARBAGE).all()) for margin in margins), "a kernel wrote outside a buffer"


class EmulatorOps(GuardedOps, NumpyOps):
    def __init__(self):
        super().__init__("emulator")
        load_device("emulator", build_emulator())

    def new_bytes(self, count):
        return np.empty(count, np.uint8)

    def view(self, array, dtype):
        return array.view(numpy_dtype(dtype))

    def to_device(self, array):
        return array

    def download(self, array):
        return array


def guarded_torch_ops(device):
    import torch

    from tests.gpu.torch_ops import TorchOps

    class GuardedTorchOps(GuardedOps, TorchOps):
        def new_bytes(self, count):
            return torch.empty(count, dtype=torch.uint8, device=device)

        def view(self, array, dtype):
            dtype = getattr(torch, dtype)
            return array.view(dtype) if array.numel() else array.to(dtype)

        def to_device(self, array):
            return torch.tensor(array, device=device)

        def download(self, array):
            data = self.view(array.reshape(-1), "uint8").cpu().numpy()
            return np.frombuffer(data.tobytes(), numpy_dtype(self.dtype(array))).reshape(array.shape)

    ops = GuardedTorchOps(device)
    ops.has_fp8_sums = "FP8 GEMM" in ops.description
    return ops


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
