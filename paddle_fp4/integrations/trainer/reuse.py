"""Holds `reuse_weights` open for the micro-batches of each of a Trainer's steps."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from paddle_fp4.integrations.trainer.library import Callback, logger, sharding_stages
from paddle_fp4.nn.reuse import reuse_weights
from paddle_fp4.paddle_api import wrap


def reuse_within_steps(trainer: Any, keep: str) -> None:
    if keep == "auto":
        # With one micro-batch a copy would serve only a recomputation, and raise the peak.
        keep = "packed" if trainer.args.gradient_accumulation_steps > 1 else "off"
    if keep == "off":
        return
    if "stage3" in sharding_stages(trainer.args):
        logger().info(
            "Quantized weights are not reused under sharding stage 3, as they would not be sharded."
        )
        return
    scope = _StepScope(keep)
    trainer.add_callback(scope)
    # Callbacks are not told of an exception, and the caller may load other weights after one.
    wrap(trainer, "train", scope.call_and_end)


class _StepScope(Callback):
    def __init__(self, keep: str) -> None:
        self._keep, self._stack = keep, contextlib.ExitStack()

    def call_and_end(self, function: Callable[..., Any], *args: Any, **named: Any) -> Any:
        with self._stack:
            return function(*args, **named)

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._stack.close()
        self._stack.enter_context(reuse_weights(keep=self._keep))

    def _end(self, *_: Any, **__: Any) -> None:
        self._stack.close()

    # An epoch can end between the micro-batches of a step.
    on_optimizer_begin = on_step_end = on_epoch_end = _end
