"""A simulated accelerator: a Paddle device plugin named `npu`, whose memory is the host's. For x86-64 Linux.

Real Paddle runs on it, with AMP, asynchronous collectives, sharding, pipelines and memory statistics.
Communication runs as late as its events allow, so a missing wait gives wrong numbers every time, and new
memory holds NaN. It says nothing of speed, of CUDA, NCCL or HCCL, or of the kernels that Ascend lacks.

Paddle finds its devices as it is imported, so all use of this one is in other processes.
"""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from harness import launcher
from harness.device.build import plugin_folder

KERNELS = ("portable", "native")
_HERE = Path(__file__).resolve().parent

T = TypeVar("T")


def launch(
    *command: object,
    nproc: int = 1,
    kernels: str = "portable",
    env: Mapping[str, str] | None = None,
    preload: Sequence[str] | None = None,
    fork: bool = True,
    **options: Any,
) -> launcher.Launched:
    """Run `SCRIPT ARGS...` or `-m MODULE ARGS...` on `nproc` devices. The rest is as in `launcher.launch`.

    The package takes its portable path there, as on any NPU. With `kernels="native"` it is given the CPU's
    kernels instead, and so runs the binding and the recorded programs, as on a GPU.
    """
    if kernels not in KERNELS:
        raise ValueError(f"kernels={kernels!r} is not one of {KERNELS}.")
    script = next((word for word in map(str, command) if word.endswith(".py")), None)
    preload = preload or (launcher.libraries_of(script) if script else launcher.PADDLE)
    with tempfile.TemporaryDirectory(prefix="npu-messages-", dir="/dev/shm") as messages:
        variables = {
            "CUSTOM_DEVICE_ROOT": str(plugin_folder()),
            "PADDLE_XCCL_BACKEND": "npu",
            "NPU_SIM_MESSAGES": messages,
            # Python's normal exit takes as long as a small training run, so only launched ranks do it.
            "NPU_SIM_TEARDOWN": str(int(not fork)),
            "PADDLE_FP4_KERNELS": "native" if kernels == "native" else "auto",
            "PYTHONPATH": f"{launcher.rank_environment()['PYTHONPATH']}{os.pathsep}{_HERE / 'site'}",
            **(env or {}),
        }
        options |= {"nproc": nproc, "env": variables, "preload": preload, "fork": fork}
        return launcher.launch(_HERE / "rank.py", kernels, *command, **options)


def call(function: Callable[..., T], *args: object, **options: Any) -> list[T]:
    """Return each device's `function(*args)`, as `launcher.call` does. `options` are those of `launch`."""
    return launcher.call(function, *args, launch=launch, **options)
