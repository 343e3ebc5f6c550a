"""Measures a run's memory and traffic on this rank."""

from __future__ import annotations

import gc
from typing import Any

import paddle
from paddlenlp.trainer import TrainerCallback

from paddle_fp4.core.meter import meter
from paddle_fp4.nn.memory import measure_kept, own_bytes
from paddle_fp4.optim.footprint import bytes_per_parameter
from paddle_fp4.paddle_api.memory import allocated_bytes, peak_bytes, reset_peak


class Footprint(TrainerCallback):
    """Make it before the model is converted: it measures the stock model then."""

    def __init__(self, trainer: Any, base_model: paddle.nn.Layer) -> None:
        # A pipeline runs the model inside a LoRA wrapper, and anything else the wrapper.
        self._model = base_model if trainer.args.pipeline_parallel_degree > 1 else trainer.model
        parameters = self._model.parameters()
        # `compare` trains several runs in one process. What the earlier ones left is no part of this one.
        gc.collect()
        self._others = max(allocated_bytes() - own_bytes(self._model), 0)
        unconverted = _kept_by_one_pass(trainer, self._model)
        self.figures: dict[str, Any] = {
            "parameters": sum(parameter.size for parameter in parameters),
            "trainable_parameters": sum(p.size for p in parameters if not p.stop_gradient),
            "saved_unconverted_bytes": unconverted,
            "saved_bf16_bytes": unconverted,  # Its earlier name.
        }

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        model, forward = self._model, self._model.forward

        def measured_once(*arguments: Any, **options: Any) -> Any:
            vars(model)["forward"] = forward
            output, self.figures["saved_bytes"] = measure_kept(model, lambda: forward(*arguments, **options))
            return output

        # A pipeline calls `forward` itself, so no hook would run. PaddleNLP's `setattr` would rewrap it.
        vars(model)["forward"] = measured_once
        meter.reset()
        reset_peak()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.figures.setdefault("gathered_bytes", meter.gathered_bytes)
        self.figures.setdefault("gathered_bf16_bytes", meter.gathered_bf16_bytes)

    def on_train_end(self, args: Any, state: Any, control: Any, optimizer: Any, **_: Any) -> None:
        self.figures["peak_bytes"] = peak_bytes() - self._others
        # At the end, since loss scaling may skip the first steps, which leaves the optimizer without state.
        self.figures["bytes_per_parameter"] = bytes_per_parameter(self._model.parameters(), optimizer)


def _kept_by_one_pass(trainer: Any, model: paddle.nn.Layer) -> int:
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
        return measure_kept(model, lambda: model.forward(**batch))[1]
