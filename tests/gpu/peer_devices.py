"""The devices on which the peer ops are tested."""

import ctypes
import os

import numpy as np

from harness.numpy_ops import NumpyOps, numpy_dtype
from harness.peers import ROOT, Torch
from paddle_fp4.core.library import library_path, load_device
from paddle_fp4.core.peer import find_transport
from tests.gpu.devices import EmulatorOps, build_cublaslt_stand_in

STAND_IN = ROOT / "build" / "peer_stand_in.so"


class Cpu:
    """Shared memory, on NumPy's arrays."""

    def __init__(self):
        self.ops, self.transport = NumpyOps(), find_transport("cpu")

    def upload(self, values, dtype="float32"):
        return np.asarray(values, "float32").astype(numpy_dtype(dtype))

    def download(self, array):
        return array.astype("float64")


class StandIn(Cpu):
    """The CUDA transport's own source, on the streams of peer_stand_in.cc."""

    def __init__(self):
        self.library, self.held = ctypes.CDLL(str(STAND_IN)), []
        load_device("stand_in", STAND_IN, str(library_path("cpu_baseline")))
        self.ops, self.transport = NumpyOps("stand_in"), str(STAND_IN)
        # NumPy frees at once, where a GPU framework frees in stream order.
        self.ops.address = lambda array: (self.held.append(array), array.ctypes.data)[1]

    def download(self, array):
        self.library.stand_in_finish_default_stream()
        self.held.clear()
        return super().download(array)

    def stall(self, seconds):
        self.library.stand_in_stall(seconds)


class Blackwell(Cpu):
    """The emulator as sm_100, over the stand-in for cuBLASLt."""

    def __init__(self):
        os.environ["EMULATED_SM"] = "100"
        self.ops, self.transport = EmulatorOps(build_cublaslt_stand_in()), find_transport("cpu")


def open_device(name, rank):
    """`name` is cpu, stand_in, blackwell, torch_cpu or torch_cuda."""
    if name.startswith("torch_"):
        return Torch(name.removeprefix("torch_"), rank)
    return {"cpu": Cpu, "stand_in": StandIn, "blackwell": Blackwell}[name]()
