"""The Trainer callback that takes over a run's output folder."""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import Any

from paddlenlp.trainer import TrainerCallback

from paddle_fp4.cli import earlier_results, ownership, results
from paddle_fp4.cli.tasks import Worker
from paddle_fp4.cli.tasks.trainer import wait_for_ranks


class FolderStart(TrainerCallback):
    """Changes the folder only after the first step, so that a run that can't train harms no earlier one.

    `new_base` is a new model that LoRA adapts. It is kept with the results, as it exists nowhere else.
    """

    def __init__(self, worker: Worker, settings: dict[str, Any], new_base: Path | None) -> None:
        self._worker, self._settings, self._new_base = worker, settings, new_base
        self._has_started = False

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._has_started:
            return
        self._has_started = True
        wait_for_ranks()
        if self._worker.rank == 0:
            self._start(Path(args.output_dir), args, state.global_step - 1)

    def _start(self, folder: Path, args: Any, step: int) -> None:
        if args.resume_from_checkpoint and Path(args.resume_from_checkpoint).parent == folder.resolve():
            if aside := earlier_results.set_aside(folder, step):
                self._worker.note(f"the results that came after step {step} are kept in {aside}.")
        elif args.overwrite_output_dir:
            earlier_results.clear(folder)
        results.write(folder / results.SETTINGS, self._settings)
        base = folder / results.BASE
        if self._new_base is not None and not base.exists():
            shutil.copytree(self._new_base, base)
            ownership.list_files(base)
