"""Tells when and where a Trainer has saved weights, whichever way it did."""

from __future__ import annotations

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from paddle_fp4.config.libraries import WITH_TRAINER
from paddle_fp4.integrations.trainer.library import Callback
from paddle_fp4.paddle_api import wrap


def after_every_save(trainer: Any, write: Callable[[Path], None]) -> None:
    """Have each rank call `write` with the folder, while the model still has the weights that were saved."""
    watcher = _Watcher(write)

    def save_and_write(save_model: Any, output_dir: str | None = None, *options: Any, **named: Any) -> None:
        save_model(output_dir, *options, **named)
        watcher.last_folder = Path(output_dir or trainer.args.output_dir)
        write(watcher.last_folder)

    wrap(trainer, "save_model", save_and_write)
    trainer.add_callback(watcher)


def checkpoint_folders(args: Any, state: Any) -> list[Path]:
    """Where this step's checkpoint goes. A zero-cost one may go to the flash device too, or only there."""
    step = state.global_step
    name = f"checkpoint-{step}"
    if not getattr(args, "enable_zero_cost_checkpoint", False):
        return [Path(args.output_dir, name)]
    folders = []
    if args.save_steps > 0 and step % args.save_steps == 0:
        folders.append(Path(args.output_dir, name))
    if args.flash_device_save_steps > 0 and step % args.flash_device_save_steps == 0:
        loaded = (sys.modules.get(f"{library}.utils.pdc_sdk") for library in WITH_TRAINER)
        folders.append(Path(next(module.FLASH_DEVICE for module in loaded if module), name))
    return folders


class _Watcher(Callback):
    """Sees the saves that don't go through `save_model`."""

    def __init__(self, write: Callable[[Path], None]) -> None:
        self._write = write
        self.last_folder: Path | None = None  # of `save_model`

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """A zero-cost checkpoint is written later, by other processes, from this step's weights."""
        for folder in checkpoint_folders(args, state):
            if folder != self.last_folder:
                self._write(folder)
        self.last_folder = None

    def on_save_hf(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._write(Path(args.output_dir, f"hf_checkpoint-{state.global_step}"))
