"""Finds out when and where a Trainer has saved weights, whichever way it did."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

from paddle_fp4.integrations.trainer.library import Callback, loaded_modules
from paddle_fp4.paddle_api import wrap


def after_every_save(trainer: Any, write: Callable[[Path], None]) -> None:
    """Have each rank call `write` with the folder, while the model still has the weights that were saved."""
    other_saves = _OtherSaves(write)

    def save_and_write(save_model: Any, output_dir: str | None = None, *args: Any, **named: Any) -> None:
        save_model(output_dir, *args, **named)
        other_saves.last_folder = Path(output_dir or trainer.args.output_dir)
        write(other_saves.last_folder)

    wrap(trainer, "save_model", save_and_write)
    trainer.add_callback(other_saves)


def checkpoint_folders(args: Any, state: Any) -> list[Path]:
    """Return the folders of this step's checkpoint. A zero-cost one may also, or only, go to flash."""
    step = state.global_step
    name = f"checkpoint-{step}"
    if not getattr(args, "enable_zero_cost_checkpoint", False):
        return [Path(args.output_dir, name)]
    folders = []
    if args.save_steps > 0 and step % args.save_steps == 0:
        folders.append(Path(args.output_dir, name))
    if args.flash_device_save_steps > 0 and step % args.flash_device_save_steps == 0:
        folders.append(Path(loaded_modules("utils.pdc_sdk")[0].FLASH_DEVICE, name))
    return folders


class _OtherSaves(Callback):
    """Sees the saves that don't go through `save_model`."""

    def __init__(self, write: Callable[[Path], None]) -> None:
        self._write = write
        self.last_folder: Path | None = None  # where `save_model` last wrote, which needs no second write

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """A zero-cost checkpoint is written later, by other processes, from this step's weights."""
        for folder in checkpoint_folders(args, state):
            if folder != self.last_folder:
                self._write(folder)
        self.last_folder = None

    def on_save_hf(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._write(Path(args.output_dir, f"hf_checkpoint-{state.global_step}"))
