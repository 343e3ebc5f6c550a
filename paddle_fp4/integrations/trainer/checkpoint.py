"""Keeps each rank's amax histories and rounding seeds in a file of their own in a Trainer's checkpoint.

As part of the model's state they would be wrong after a resume: the Trainer saves one data-parallel rank's
copy, and under LoRA none. Without them, the saved weights are exactly a stock model's.
"""

from __future__ import annotations

import zipfile
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import numpy as np
import paddle

from paddle_fp4.config.errors import ConfigError
from paddle_fp4.core.writing import atomic_path
from paddle_fp4.integrations.trainer.library import Callback, warn
from paddle_fp4.integrations.trainer.saving import checkpoint_folders
from paddle_fp4.nn import QuantizedLinear
from paddle_fp4.ops.state import ExactBuffers
from paddle_fp4.paddle_api import wrap
from paddle_fp4.paddle_api.layers import buffers_of, leave_out_of_state_dict

SWITCH_FILE = "fp4_switch.json"
_STATE_FILES = "fp4_state.rank*of*.npz"

_resume_from: ContextVar[Any] = ContextVar("the argument of the running Trainer's train", default=None)


def detach_state(model: paddle.nn.Layer) -> dict[str, paddle.Tensor]:
    """Take this package's buffers out of the model's state dict. Return the layers' scaling state, by key."""
    buffers: dict[str, paddle.Tensor] = {}
    for name, layer in model.named_sublayers():
        if isinstance(layer, ExactBuffers):
            leave_out_of_state_dict(layer, buffers_of(layer))
        elif isinstance(layer, QuantizedLinear):
            ours = [key for key in buffers_of(layer) if key.startswith(("fp4_state.", "packed_weight."))]
            leave_out_of_state_dict(layer, ours)
            if layer.fp4_state is not None:
                buffers |= dict(layer.fp4_state.named_buffers(prefix=f"{name}.fp4_state"))
    return buffers


def separate_state(trainer: Any) -> None:
    """Save the layers' state beside the model's in every checkpoint, and load it at a resume."""
    detach_state(trainer.model)
    trainer.add_callback(_StateKeeper(trainer.model))

    # Callbacks are not told which checkpoint a run resumes from.
    def note_checkpoint(train: Any, resume_from_checkpoint: Any = None, *args: Any, **named: Any) -> Any:
        token = _resume_from.set(resume_from_checkpoint)
        try:
            return train(resume_from_checkpoint, *args, **named)
        finally:
            _resume_from.reset(token)

    wrap(trainer, "train", note_checkpoint)


def replace_state_on_save(trainer: Any) -> None:
    """Have `save_model` replace an earlier run's state files. No rank touches one that another may write."""

    def save_and_replace(save_model: Any, output_dir: str | None = None, *args: Any, **named: Any) -> None:
        save_model(output_dir, *args, **named)
        own = _state_file(Path(output_dir or trainer.args.output_dir))
        if trainer.args.should_save:
            own.with_name(SWITCH_FILE).unlink(missing_ok=True)
        for path in own.parent.glob(_STATE_FILES):
            if path == own:
                _save(trainer.model, own)
            elif not path.name.endswith(f"of{paddle.distributed.get_world_size()}.npz"):
                path.unlink(missing_ok=True)

    wrap(trainer, "save_model", save_and_replace)


def resumed_checkpoint(args: Any, state: Any) -> Path | None:
    """The checkpoint that the Trainer has loaded as training begins, if it has."""
    given = _resume_from.get()
    if given is True:
        return Path(args.output_dir, f"checkpoint-{state.global_step}")
    return Path(given) if given else None


def best_checkpoint(args: Any, state: Any) -> Path | None:
    """The checkpoint whose weights the Trainer has loaded as training ends, if it has."""
    best = args.load_best_model_at_end and state.best_model_checkpoint
    return Path(best) if best else None


def _state_file(folder: Path) -> Path:
    rank, ranks = paddle.distributed.get_rank(), paddle.distributed.get_world_size()
    return folder / f"fp4_state.rank{rank}of{ranks}.npz"


def _save(model: paddle.nn.Layer, path: Path) -> None:
    buffers = detach_state(model)
    if not buffers:
        path.unlink(missing_ok=True)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_path(path) as temporary, temporary.open("wb") as file:
        np.savez(file, **{name: buffer.numpy() for name, buffer in buffers.items()})


def _load(model: paddle.nn.Layer, folder: Path) -> None:
    """Load layer by layer, so that a change to some layers' recipes does not reset the others' state."""
    buffers, own = detach_state(model), _state_file(folder)
    if not buffers:
        return
    # Under another number of ranks, the largest amax of any rank covers all the tokens, and any seed will do.
    paths = [own] if own.is_file() else sorted(folder.glob(_STATE_FILES))
    files = [_read(path) for path in paths]
    fresh = []
    for name, buffer in buffers.items():
        saved = [file[name] for file in files if name in file and list(file[name].shape) == buffer.shape]
        if saved:
            # An amax is stored as its bits. It is never negative, so larger bits mean a larger value.
            paddle.assign(paddle.to_tensor(np.max(saved, axis=0)), buffer)
        else:
            fresh.append(name.partition(".fp4_state")[0])
    if layers := list(dict.fromkeys(fresh)):
        warn(
            f"{folder} has no FP4 state for the recipe of {len(layers)} layers, such as {layers[0]}. "
            "They start with fresh state, as in a new run."
        )


def _read(path: Path) -> dict[str, np.ndarray]:
    try:
        with np.load(path) as file:
            return dict(file)
    except (zipfile.BadZipFile, EOFError, ValueError) as error:
        raise ConfigError(
            f"{path} is damaged ({error}). Resume from another checkpoint, or delete the file."
        ) from None


class _StateKeeper(Callback):
    """Saves and loads the state. It looks the buffers up each time, as a switch of recipe replaces them."""

    def __init__(self, model: paddle.nn.Layer) -> None:
        self._model = model

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        for folder in checkpoint_folders(args, state):
            _save(self._model, _state_file(folder))

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if folder := resumed_checkpoint(args, state):
            _load(self._model, folder)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if best := best_checkpoint(args, state):
            _load(self._model, best)
