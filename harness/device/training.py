"""Trains a small Llama with PaddleNLP's Trainer on the simulated device, as stock or under a recipe."""

from __future__ import annotations

import pickle
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from harness import device, launcher
from harness.device.cases import keys_of
from harness.launcher import PADDLENLP

SCRIPT = Path(__file__).resolve().with_name("pretrain.py")


@dataclass(frozen=True)
class Run:
    losses: list[float]  # each logged step's, and then the evaluation's if there is one
    moved: dict[tuple[int, str], np.ndarray]  # (rank, parameter) -> its change since it was initialized
    peaks: list[int]  # the most bytes that each device held
    loss_scale: float | None  # GradScaler's, at the end
    mc2_calls: dict[str, int]
    log: str  # rank 0's

    def distances(self, other: Run) -> dict[tuple[int, str], float]:
        """The relative error of each weight matrix's total update, against the other run's."""
        assert self.moved.keys() == other.moved.keys()
        return {
            key: float(np.linalg.norm(self.moved[key] - theirs) / np.linalg.norm(theirs))
            for key, theirs in other.moved.items()
            if theirs.ndim == 2 and theirs.any()
        }


def train(
    case: str,
    recipe: str = "stock",
    kernels: str = "portable",
    *,
    script: Path = SCRIPT,
    preload: Sequence[str] = PADDLENLP,
    fork: bool = True,
    timeout: float = 300,
    **keys: Any,
) -> Run:
    """Run a case of cases.py. `keys` add to it: `train("o2+mg+long", "fp4", "native", fp4_fuse=0)`.

    A "stock" run never imports this package. Any other goes through `paddle-fp4 run`.
    With `device="cpu"` the ranks are CPUs on gloo, which can run `cases.cpu_case(case)`.
    """
    with tempfile.TemporaryDirectory(prefix="train-") as folder:
        keys = keys_of(case) | {"output_dir": folder, "results": folder} | keys
        nproc = keys.pop("ranks")
        env = {key: str(keys.pop(key)) for key in list(keys) if key.startswith("FLAGS_")}
        if recipe == "stock":
            command, kernels = [str(script)], "portable"
            keys = {key: value for key, value in keys.items() if not key.startswith("fp4_")}
        else:
            command = ["-m", "paddle_fp4", "run", str(script), "--fp4_recipe", recipe]
        command += [word for key, value in keys.items() for word in (f"--{key}", str(value))]
        launch = launcher.launch if keys["device"] == "cpu" else partial(device.launch, kernels=kernels)
        launched = launch(*command, nproc=nproc, env=env, preload=preload, fork=fork, timeout=timeout)
        results = [pickle.loads(Path(folder, f"rank{rank}.pickle").read_bytes()) for rank in range(nproc)]
    return Run(
        losses=results[0]["losses"],
        moved={(rank, k): v for rank, result in enumerate(results) for k, v in result["moved"].items()},
        peaks=[result["peak"] for result in results],
        loss_scale=results[0]["loss_scale"],
        mc2_calls=results[0]["mc2_calls"],
        log=launched.rank_logs[0],
    )
