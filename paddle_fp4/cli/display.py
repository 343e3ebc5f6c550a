"""Tables and JSON for standard output, progress for standard error, and plots."""

from __future__ import annotations

import contextlib
import json
import logging
import math
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from paddle_fp4.config.errors import ConfigError


def table(header: Sequence[str], rows: Sequence[Sequence[str]], text_columns: int = 1) -> str:
    """An aligned Markdown table. Columns after the first `text_columns` are numbers, set to the right."""
    widths = [max(4, *map(len, column)) for column in zip(header, *rows, strict=True)]
    rule = ["-" * w if i < text_columns else "-" * (w - 1) + ":" for i, w in enumerate(widths)]

    def line(cells: Sequence[str]) -> str:
        padded = (
            cell.ljust(widths[i]) if i < text_columns else cell.rjust(widths[i])
            for i, cell in enumerate(cells)
        )
        return "| " + " | ".join(padded) + " |"

    return "\n".join(map(line, [header, rule, *rows]))


def size(nbytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if nbytes < 1000:
            return f"{nbytes:.0f} B" if unit == "B" else f"{nbytes:.1f} {unit}"
        nbytes /= 1000
    return f"{nbytes:.1f} TB"


def count(number: int) -> str:
    return f"{number / 1e6:.1f}M" if number >= 1e6 else f"{number:,}"


def print_json(value: Any) -> None:
    """Strict JSON has no NaN or infinity, so they are printed as null."""
    strict = json.loads(json.dumps(value), parse_constant=lambda _: None)
    print(json.dumps(strict, indent=2))


def note(text: str) -> None:
    print("paddle-fp4:", text, file=sys.stderr, flush=True)


@contextlib.contextmanager
def warnings_once() -> Iterator[None]:
    """A setting is checked both here and on the ranks, and again for each of several runs."""
    seen = set()

    def is_new(record: logging.LogRecord) -> bool:
        new = record.getMessage() not in seen
        seen.add(record.getMessage())
        return new

    logger = logging.getLogger("paddle_fp4")
    logger.addFilter(is_new)
    try:
        yield
    finally:
        logger.removeFilter(is_new)


class Progress:
    """One line that is redrawn on a terminal; elsewhere, a line for each tenth of the work."""

    def __init__(self) -> None:
        self._redraw = sys.stderr.isatty()
        self._label, self._tenth = "", -1
        self._started = (0.0, 0)

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *_: object) -> None:
        self.clear()

    def clear(self) -> None:
        if self._redraw:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)

    def update(self, label: str, done: int, total: int, note: str) -> None:
        if label != self._label:
            self._label, self._tenth, self._started = label, -1, (time.monotonic(), done)
        text = f"{label} {done}/{total}  {note}".rstrip() if total else f"{label} ..."
        start_time, start_done = self._started
        if start_done < done < total:
            seconds = math.ceil((time.monotonic() - start_time) * (total - done) / (done - start_done))
            text += f"  {seconds // 60}:{seconds % 60:02} left"
        tenth = 10 * done // max(total, 1)
        if self._redraw:
            print(f"\r{text}\x1b[K", end="", file=sys.stderr, flush=True)
        elif tenth != self._tenth:
            print(text, file=sys.stderr, flush=True)
        self._tenth = tenth


Curves = Mapping[str, tuple[Sequence[float], Sequence[float]]]


def plot(path: Path, panels: Mapping[str, Curves], x_label: str) -> None:
    """Save a PNG with one panel for each y label; the panels hold the same named curves."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6 * len(panels) + 2, 4.5), layout="constrained")
    for axes, (y_label, curves) in zip(
        figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True
    ):
        for name, (x, y) in curves.items():
            axes.plot(x, y, label=name, linewidth=1.2)
        axes.set(xlabel=x_label, ylabel=y_label)
        axes.grid(alpha=0.3)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right upper")
    save(figure, path)


def save(figure: Any, path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, dpi=120, format="png")
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}") from None
