"""The devices on which the peer ops run without Paddle, and how their ranks are started."""

import contextlib
import ctypes
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from paddle_fp4.core.library import library_path, load_device
from paddle_fp4.core.peer import PeerComm, PeerGroup, find_transport
from tests.numpy_ops import NumpyOps, numpy_dtype

ROOT = Path(__file__).resolve().parents[2]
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


class Torch:
    """CUDA IPC. With "cpu" the same lines run over shared memory."""

    def __init__(self, kind, rank):
        import torch

        from tests.gpu.torch_ops import TorchOps

        if kind == "cuda":
            torch.cuda.set_device(rank % torch.cuda.device_count())
            torch.zeros(1, device=kind)  # makes the GPU's context current
        self.torch, self.ops, self.transport = torch, TorchOps(kind), find_transport(kind)

    def upload(self, values, dtype="float32"):
        host = self.torch.tensor(np.asarray(values, "float32")).to(getattr(self.torch, dtype))
        return host.to(self.ops.device, non_blocking=True)

    def download(self, array):
        return array.double().cpu().numpy()

    def stall(self, seconds):
        self.torch.cuda._sleep(int(seconds * 2e9))


def open_device(name, rank):
    """`name` is cpu, stand_in, torch_cpu or torch_cuda."""
    if name.startswith("torch_"):
        return Torch(name.removeprefix("torch_"), rank)
    return {"cpu": Cpu, "stand_in": StandIn}[name]()


def join(device, rank, size, split_rows):
    """Connect a process that `run_ranks` has started to the others."""
    group = PeerGroup(device.ops, device.transport, rank, size, split_rows)
    paths = [Path(os.environ["PEER_FOLDER"], f"address{other}") for other in range(size)]
    unfinished = paths[rank].with_suffix(".part")
    unfinished.write_text(group.address)
    unfinished.rename(paths[rank])
    deadline = time.monotonic() + 120
    while not all(path.exists() for path in paths):
        assert time.monotonic() < deadline, "another rank never started"
        time.sleep(0.01)
    group.connect([path.read_text() for path in paths])
    return PeerComm(group, "a test")


@dataclass
class Ended:
    returncode: int
    log: str


def run_ranks(module, size, *args, env=None, timeout=300):
    """Run `python -m module RANK SIZE args...` once for each rank, and wait for them all."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        env = {
            **os.environ,
            "PEER_FOLDER": folder,
            "OMP_NUM_THREADS": "1",
            "OPENBLAS_NUM_THREADS": "1",
            **(env or {}),
        }
        logs, processes = [Path(folder, f"log{rank}") for rank in range(size)], []
        for rank, log in enumerate(logs):
            command = [sys.executable, "-u", "-m", module, *map(str, (rank, size, *args))]
            sink = stack.enter_context(log.open("wb"))
            processes.append(subprocess.Popen(command, cwd=ROOT, env=env, stdout=sink, stderr=sink))
            stack.enter_context(processes[-1])
            stack.callback(processes[-1].kill)
        deadline = time.monotonic() + timeout
        for process in processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(0, deadline - time.monotonic()))
        return [Ended(process.poll(), log.read_text()) for process, log in zip(processes, logs, strict=True)]
