"""Measures a run's memory and traffic on this rank, during its first step."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import paddle
from paddlenlp.trainer import TrainerCallback

from paddle_fp4.core.meter import meter
from paddle_fp4.nn.memory import measure_kept, storages


class Footprint(TrainerCallback):
    """Make it before the model is converted: it measures the stock model then."""

    def __init__(self, trainer: Any, model: paddle.nn.Layer) -> None:
        self._model = model
        self._parameters = sum(parameter.size for parameter in model.parameters())
        self._gradient_bytes = 0
        unconverted = _kept_by_one_pass(trainer, model)
        self.figures: dict[str, Any] = {
            "parameters": self._parameters,
            "trainable_parameters": sum(p.size for p in model.parameters() if not p.stop_gradient),
            "saved_unconverted_bytes": unconverted,
            "saved_bf16_bytes": unconverted,  # Its earlier name.
        }

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # A pipeline calls `forward` itself, so no hook would run.
        self._model.forward = self._measured_forward
        meter.reset()

    def _measured_forward(self, *arguments: Any, **options: Any) -> Any:
        model = self._model
        del model.forward
        output, self.figures["saved_bytes"] = measure_kept(
            model, lambda: model.forward(*arguments, **options)
        )
        return output

    def on_optimizer_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if "bytes_per_parameter" not in self.figures:
            gradients = [(p.grad, getattr(p, "main_grad", None)) for p in self._model.parameters()]
            self._gradient_bytes = _bytes_of(gradients)

    def on_optimizer_end(self, args: Any, state: Any, control: Any, optimizer: Any, **_: Any) -> None:
        if "bytes_per_parameter" in self.figures:
            return
        packed = [buffer for name, buffer in self._model.named_buffers() if ".packed_weight." in name]
        held = {
            "weights": _bytes_of([self._model.parameters(), packed]),
            "gradients": self._gradient_bytes,
            "optimizer": _bytes_of(optimizer.state_dict().values()),
        }
        held["total"] = sum(held.values())
        self.figures |= {
            "gathered_bytes": meter.gathered_bytes,
            "gathered_bf16_bytes": meter.gathered_bf16_bytes,
            "bytes_per_parameter": {part: nbytes / self._parameters for part, nbytes in held.items()},
        }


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


def _bytes_of(nests: Iterable[Any]) -> int:
    return sum(storages(paddle.utils.flatten(list(nests))).values())
