"""Starts and connects ranks that run the peer ops with no Paddle."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from paddle_fp4.core.agreement import CallContext
from paddle_fp4.core.peer import PeerComm, PeerGroup, find_transport
from paddle_fp4.core.protocols import Array
from paddle_fp4.core.settings import Settings
from paddle_fp4.core.writing import write_file

ROOT = Path(__file__).resolve().parents[1]


class Torch:
    """CUDA IPC. With "cpu" the same lines run over shared memory."""

    def __init__(self, kind: str, rank: int) -> None:
        import torch

        from harness.torch_ops import TorchOps

        if kind == "cuda":
            torch.cuda.set_device(rank % torch.cuda.device_count())
            torch.zeros(1, device=kind)  # makes the GPU's context current
        self.torch, self.ops, self.transport = torch, TorchOps(kind), find_transport(kind)

    def upload(self, values: object, dtype: str = "float32") -> Array:
        host = self.torch.tensor(np.asarray(values, "float32")).to(getattr(self.torch, dtype))
        return host.to(self.ops.device, non_blocking=True)

    def download(self, array: Array) -> np.ndarray:
        return array.double().cpu().numpy()

    def stall(self, seconds: float) -> None:
        self.torch.cuda._sleep(int(seconds * 2e9))


def join(device: Any, rank: int, size: int, split_rows: int) -> PeerComm:
    """Connect a process that `run_ranks` has started to the others."""
    group = PeerGroup(device.ops, device.transport, rank, size, split_rows)
    paths = [Path(os.environ["PEER_FOLDER"], f"address{other}") for other in range(size)]
    write_file(paths[rank], group.address.encode())
    deadline = time.monotonic() + 120
    while not all(path.exists() for path in paths):
        assert time.monotonic() < deadline, "another rank never started"
        time.sleep(0.01)
    group.connect([path.read_text() for path in paths])
    context = CallContext(size, "a test")
    context.timeout = Settings.from_env().timeout
    return PeerComm(group, context)


@dataclass
class Ended:
    returncode: int | None
    log: str


def run_ranks(
    module: str, size: int, *args: object, env: Mapping[str, str] | None = None, timeout: float = 300
) -> list[Ended]:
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
