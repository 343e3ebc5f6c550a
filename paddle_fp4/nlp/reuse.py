"""Holds `reuse_weights` open for the micro-batches of each of a Trainer's steps."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from paddle_fp4.nlp.library import Callback, logger
from paddle_fp4.nn.reuse import reuse_weights


def reuse_within_steps(trainer: Any) -> None:
    if any(getattr(stage, "value", stage) == "stage3" for stage in trainer.args.sharding or ()):
        logger().info(
            "Quantized weights are not reused under sharding stage 3, as they would not be sharded."
        )
        return
    scope = _StepScope()
    trainer.add_callback(scope)
    # No callback hears of an exception, and the caller may load other weights after one.
    trainer.train = scope.ending(trainer.train)


class _StepScope(Callback):
    def __init__(self) -> None:
        self._stack = contextlib.ExitStack()

    def ending(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call_and_end(*args: Any, **kwargs: Any) -> Any:
            with self._stack:
                return function(*args, **kwargs)

        return call_and_end

    def on_train_begin(self, *_: Any, optimizer: Any = None, **__: Any) -> None:
        # A subclass's `training_step` may step the optimizer itself, as fleet's `train_batch` does.
        if optimizer is not None:
            optimizer.step = self.ending(optimizer.step)

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._stack.close()
        self._stack.enter_context(reuse_weights())

    def _end(self, *_: Any, **__: Any) -> None:
        self._stack.close()

    # An epoch can end between the micro-batches of a step.
    on_optimizer_begin = on_step_end = on_epoch_end = _end
