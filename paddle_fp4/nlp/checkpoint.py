"""Keeps each rank's amax histories and rounding seeds in a file of their own in a Trainer's checkpoint.

As part of the model's state they would be wrong after a resume: the Trainer saves one data-parallel rank's
copy, and under LoRA none. Apart from them, the saved weights are exactly a stock model's.
"""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

import numpy as np
import paddle

from paddle_fp4.nlp.library import Callback, logger
from paddle_fp4.nn import QuantizedLinear
from paddle_fp4.ops.state import ExactBuffers


def detach_state(model: paddle.nn.Layer) -> dict[str, paddle.Tensor]:
    """Take this package's buffers out of the model's state, and return those that change, by their keys."""
    buffers: dict[str, paddle.Tensor] = {}
    for name, layer in model.named_sublayers():
        if isinstance(layer, ExactBuffers):
            layer._non_persistable_buffer_names_set.update(layer._buffers)
        elif isinstance(layer, QuantizedLinear):
            ours = [key for key in layer._buffers if key.startswith(("fp4_state.", "packed_weight."))]
            layer._non_persistable_buffer_names_set.update(ours)
            if layer.fp4_state is not None:
                buffers |= dict(layer.fp4_state.named_buffers(prefix=f"{name}.fp4_state"))
    return buffers


def separate_state(trainer: Any) -> None:
    """Save the layers' state beside the model's in every checkpoint, and load it at a resume."""
    detach_state(trainer.model)
    keeper = _StateKeeper(trainer.model)
    trainer.add_callback(keeper)
    train = trainer.train

    # Callbacks are not told which checkpoint a run resumes from.
    @functools.wraps(train)
    def train_and_note_checkpoint(resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        keeper.resume_from = resume_from_checkpoint
        return train(resume_from_checkpoint, *args, **kwargs)

    trainer.train = train_and_note_checkpoint


class _StateKeeper(Callback):
    """Looks the buffers up each time, since a switch of recipe replaces them."""

    def __init__(self, model: paddle.nn.Layer) -> None:
        self._model = model
        self._name = (
            f"fp4_state.rank{paddle.distributed.get_rank()}of{paddle.distributed.get_world_size()}.npz"
        )
        self.resume_from: Any = None

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        buffers = detach_state(self._model)
        if not buffers:
            return
        folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
        folder.mkdir(parents=True, exist_ok=True)
        partial = folder / f"partial.{self._name}"
        np.savez(partial, **{name: buffer.numpy() for name, buffer in buffers.items()})
        partial.replace(folder / self._name)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        buffers = detach_state(self._model)
        if not (buffers and self.resume_from):
            return
        newest = Path(args.output_dir, f"checkpoint-{state.global_step}")
        path = (newest if self.resume_from is True else Path(self.resume_from)) / self._name
        saved = dict(np.load(path)) if path.is_file() else {}
        if saved.keys() != buffers.keys():
            logger().warning(f"{path} is absent or from another recipe, so FP4 scaling starts afresh.")
            return
        for name, buffer in buffers.items():
            paddle.assign(paddle.to_tensor(saved[name]), buffer)
