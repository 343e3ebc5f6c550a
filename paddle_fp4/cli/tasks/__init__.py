"""The work of each command, done in worker processes. A task's `run(payload, worker)` returns JSON values."""

from __future__ import annotations

import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paddle_fp4.integrations.trainer.library import OwnWarning

EVENTS = "progress.jsonl"  # the file in which the first rank leaves its progress and warnings


@dataclass(frozen=True)
class Worker:
    """A task's rank, and its way to report to the command that started it."""

    rank: int
    scratch: Path  # a folder that the ranks share, removed when the task ends

    def progress(self, label: str, done: int = 0, total: int = 0, note: str = "") -> None:
        self._send({"label": label, "done": done, "total": total, "note": note})

    def note(self, text: str) -> None:
        """Show a line that stays on the command's terminal."""
        self._send({"warning": text})

    def forward_warning(self, record: logging.LogRecord) -> bool:
        """A logging filter that also shows warnings on the command's terminal."""
        if record.levelno >= logging.WARNING:
            self.note(record.getMessage())
        return True

    def forward_own_warning(self, record: logging.LogRecord) -> bool:
        """The same for a library's logger, whose own warnings are many and stay in the rank's log."""
        return self.forward_warning(record) if isinstance(record.msg, OwnWarning) else True

    def _send(self, event: dict[str, Any]) -> None:
        if self.rank == 0:
            with (self.scratch / EVENTS).open("a") as events:
                print(json.dumps(event), file=events)
