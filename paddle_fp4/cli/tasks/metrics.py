"""The Trainer callbacks that measure a run: its loss and speed, and its memory and traffic."""

from __future__ import annotations

import dataclasses
import gc
import statistics
import time
from pathlib import Path
from typing import Any

import paddle
from paddlenlp.trainer import TrainerCallback

from paddle_fp4.cli import results
from paddle_fp4.cli.memory import bytes_per_parameter, measure_kept, model_bytes
from paddle_fp4.cli.tasks import Worker
from paddle_fp4.cli.tasks.trainer import TokenMean
from paddle_fp4.core.meter import meter
from paddle_fp4.nn.base import QuantizedLinear
from paddle_fp4.nn.function import connect
from paddle_fp4.paddle_api.memory import allocated_bytes, peak_bytes, reset_peak

_LAST_STEPS = 10


class Metrics(TrainerCallback):
    """Writes metrics.jsonl, and times the steps without evaluation and saving."""

    def __init__(
        self, worker: Worker, label: str, folder: Path, tokens_per_step: int, mean: TokenMean
    ) -> None:
        self._worker, self._label, self._folder = worker, label, folder
        self._tokens, self._mean = tokens_per_step, mean
        self._started = 0.0
        self._is_training = False
        self._seconds: list[float] = []
        self._unwritten: list[dict[str, Any]] = []

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._is_training = True

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._started = time.perf_counter()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if paddle.get_device() != "cpu":
            paddle.device.synchronize()
        self._seconds.append(time.perf_counter() - self._started)
        # Log every step: the Trainer's mean over several would not weight them by their target tokens.
        control.should_log = True

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if "loss" not in logs or self._worker.rank != 0:
            return
        self._unwritten.append({"loss": logs["loss"], "steps": 1, "target_tokens": self._mean.step_targets})
        step = state.global_step
        if step % args.logging_steps and step < state.max_steps and not control.should_save:
            return
        row = {"step": step, **_combined(self._unwritten), "learning_rate": logs["learning_rate"]}
        row["tokens_per_second"] = round(self._tokens / self._seconds[-1], 1)
        self._unwritten.clear()
        with (self._folder / results.METRICS).open("a") as metrics:
            metrics.write(results.as_line(row))
        note = f"loss {row['loss']:.4f}  {row['tokens_per_second']:,.0f} tokens/s"
        self._worker.progress(self._label, step, state.max_steps, note)

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: dict[str, Any], **_: Any) -> None:
        if self._is_training:  # The evaluations before and after it are in the summary.
            self._worker.note(f"{self._label} {state.global_step}: held-out loss {metrics['eval_loss']:.4f}")

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._is_training = False

    def summary(self, max_steps: int) -> dict[str, Any]:
        rows = results.read_lines(self._folder / results.METRICS)
        # Lines from earlier releases have no counts.
        last = _combined([row for row in rows if row["step"] > max_steps - _LAST_STEPS and "steps" in row])
        # The first step also loads the kernels.
        speed = self._tokens / statistics.fmean(self._seconds[1:] or self._seconds)
        return {"loss": last["loss"], "loss_steps": last["steps"], "tokens_per_second": speed}


def _combined(rows: list[dict[str, Any]]) -> dict[str, Any]:
    """One row for the steps of several, with the loss averaged over their target tokens."""
    targets = sum(row["target_tokens"] for row in rows)
    return {
        "loss": sum(row["loss"] * (row["target_tokens"] / targets) for row in rows),
        "steps": sum(row["steps"] for row in rows),
        "target_tokens": targets,
    }


class ResourceUsage(TrainerCallback):
    """Measures this rank's memory and traffic. Create it before conversion, to measure the stock model."""

    def __init__(self, trainer: Any, base_model: paddle.nn.Layer) -> None:
        # A pipeline calls the base model directly, even when it has a LoRA wrapper.
        self._model = base_model if trainer.args.pipeline_parallel_degree > 1 else trainer.model
        parameters = self._model.parameters()
        # `compare` trains several runs in one process, and what earlier ones left allocated must not count.
        gc.collect()
        self._other_bytes = max(allocated_bytes() - model_bytes(self._model), 0)
        unconverted = _saved_bytes_of_forward(trainer, self._model)
        self.figures: dict[str, Any] = {
            "parameters": sum(parameter.size for parameter in parameters),
            "trainable_parameters": sum(p.size for p in parameters if not p.stop_gradient),
            "saved_unconverted_bytes": unconverted,
        }

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        model, forward = self._model, self._model.forward

        def measured_once(*arguments: Any, **options: Any) -> Any:
            vars(model)["forward"] = forward
            output, self.figures["saved_bytes"] = measure_kept(model, lambda: forward(*arguments, **options))
            return output

        # A pipeline calls `forward` itself, so no hook would run. PaddleNLP's `setattr` would rewrap it.
        vars(model)["forward"] = measured_once
        # A backend tests itself as it connects, once in a process. That is no part of a run's peak.
        _connect_layers(model)
        meter.reset()
        reset_peak()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if "sent_bytes" not in self.figures:
            self.figures |= dataclasses.asdict(meter) | {"backends": _backends_of(self._model)}

    def on_train_end(self, args: Any, state: Any, control: Any, optimizer: Any, **_: Any) -> None:
        self.figures["peak_bytes"] = peak_bytes() - self._other_bytes
        # At the end, since loss scaling may skip the first steps, which leaves the optimizer without state.
        self.figures["bytes_per_parameter"] = bytes_per_parameter(self._model.parameters(), optimizer)


def _connect_layers(model: paddle.nn.Layer) -> list[Any]:
    configs = [layer.fp4_config for layer in model.sublayers() if isinstance(layer, QuantizedLinear)]
    return [connect(config) for config in configs if config.group is not None]


def _backends_of(model: paddle.nn.Layer) -> list[str]:
    """Name the ways in which the converted layers communicate, such as "peer at wire=16"."""
    return sorted({f"{comm.name} at wire={comm.context.wire}" for comm in _connect_layers(model)})


def _saved_bytes_of_forward(trainer: Any, model: paddle.nn.Layer) -> int:
    args = trainer.args
    windows = [trainer.train_dataset[index] for index in range(args.per_device_train_batch_size)]
    batch = {key: paddle.to_tensor([window[key] for window in windows]) for key in windows[0]}
    if args.pipeline_parallel_degree > 1:
        # Only the first stage can run alone, and only its figures are reported.
        if args.pipeline_parallel_rank > 0:
            return 0
        batch = {"input": batch["input_ids"]}
    model.train()
    with trainer.autocast_smart_context_manager():
        _, saved_bytes = measure_kept(model, lambda: model.forward(**batch))
    return saved_bytes
