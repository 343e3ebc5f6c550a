"""Writes a run's metrics file, and times its steps without evaluation and saving."""

from __future__ import annotations

import json
import statistics
import time
from pathlib import Path
from typing import Any

import paddle
from paddlenlp.trainer import TrainerCallback

from paddle_fp4.cli import results
from paddle_fp4.cli.tasks.trainer import TokenMean
from paddle_fp4.cli.worker import Worker

_LAST_STEPS = 10


class Metrics(TrainerCallback):
    def __init__(self, worker: Worker, label: str, folder: Path, tokens_a_step: int, mean: TokenMean) -> None:
        self._worker, self._label, self._folder = worker, label, folder
        self._tokens, self._mean = tokens_a_step, mean
        self._started = 0.0
        self._seconds: list[float] = []
        self._unwritten: list[dict[str, Any]] = []

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._worker.rank == 0:
            results.drop_steps_after(self._folder, state.global_step)

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._started = time.perf_counter()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if paddle.get_device() != "cpu":
            paddle.device.synchronize()
        self._seconds.append(time.perf_counter() - self._started)
        # The Trainer's own mean of several steps would not weigh them by their targets.
        control.should_log = True

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if "loss" not in logs or self._worker.rank != 0:
            return
        self._unwritten.append({"loss": logs["loss"], "steps": 1, "target_tokens": self._mean.step_targets})
        step = state.global_step
        if step % args.logging_steps and step < state.max_steps and not control.should_save:
            return
        row = {"step": step, **_join(self._unwritten), "learning_rate": logs["learning_rate"]}
        row["tokens_per_second"] = round(self._tokens / self._seconds[-1], 1)
        self._unwritten.clear()
        with (self._folder / results.METRICS).open("a") as metrics:
            print(json.dumps(row), file=metrics)
        note = f"loss {row['loss']:.4f}  {row['tokens_per_second']:,.0f} tokens/s"
        self._worker.progress(self._label, step, state.max_steps, note)

    def summary(self, max_steps: int) -> dict[str, Any]:
        rows = results.read_lines(self._folder / results.METRICS)
        # Lines from earlier releases have no counts.
        last = _join([row for row in rows if row["step"] > max_steps - _LAST_STEPS and "steps" in row])
        # The first step also loads the kernels.
        speed = self._tokens / statistics.fmean(self._seconds[1:] or self._seconds)
        return {"loss": last["loss"], "loss_steps": last["steps"], "tokens_per_second": speed}


def _join(rows: list[dict[str, Any]]) -> dict[str, Any]:
    totals = {key: sum(row[key] for row in rows) for key in ("steps", "target_tokens")}
    return {
        "loss": sum(row["loss"] * (row["target_tokens"] / totals["target_tokens"]) for row in rows)
    } | totals
