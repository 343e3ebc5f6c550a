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
from paddle_fp4.ops.state import ExactBuffers


def separate_state(trainer: Any) -> None:
    """Take this package's buffers out of the model's state, and save those that change beside it."""
    buffers: dict[str, paddle.Tensor] = {}
    for name, layer in trainer.model.named_sublayers():
        if isinstance(layer, ExactBuffers):
            layer._non_persistable_buffer_names_set.update(layer._buffers)
            if "fp4_state" in name.split("."):
                buffers |= dict(layer.named_buffers(prefix=name))
    if not buffers:
        return
    keeper = _StateKeeper(buffers)
    trainer.add_callback(keeper)
    train = trainer.train

    # Callbacks are not told which checkpoint a run resumes from.
    @functools.wraps(train)
    def train_and_note_checkpoint(resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        keeper.resume_from = resume_from_checkpoint
        return train(resume_from_checkpoint, *args, **kwargs)

    trainer.train = train_and_note_checkpoint


class _StateKeeper(Callback):
    def __init__(self, buffers: dict[str, paddle.Tensor]) -> None:
        self._buffers = buffers
        self._name = (
            f"fp4_state.rank{paddle.distributed.get_rank()}of{paddle.distributed.get_world_size()}.npz"
        )
        self.resume_from: Any = None

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
        folder.mkdir(parents=True, exist_ok=True)
        partial = folder / f"partial.{self._name}"
        np.savez(partial, **{name: buffer.numpy() for name, buffer in self._buffers.items()})
        partial.replace(folder / self._name)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not self.resume_from:
            return
        newest = Path(args.output_dir, f"checkpoint-{state.global_step}")
        path = (newest if self.resume_from is True else Path(self.resume_from)) / self._name
        saved = dict(np.load(path)) if path.is_file() else {}
        if saved.keys() != self._buffers.keys():
            logger().warning(f"{path} is absent or from another recipe, so FP4 scaling starts afresh.")
            return
        for name, buffer in self._buffers.items():
            paddle.assign(paddle.to_tensor(saved[name]), buffer)
