"""Tables and JSON for standard output, progress for standard error, and plots."""

from __future__ import annotations

import contextlib
import io
import json
import logging
import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from paddle_fp4.config.errors import ConfigError


def table(header: Sequence[str], rows: Sequence[Sequence[str]], text_columns: int = 1) -> str:
    """An aligned Markdown table. Columns after the first `text_columns` are numbers, aligned right."""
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
    """Print strict JSON, which has no NaN or infinity: they become null."""
    strict = json.loads(json.dumps(value), parse_constant=lambda _: None)
    print(json.dumps(strict, indent=2))


def note(text: str) -> None:
    """Print a remark that is not part of the result."""
    print("paddle-fp4:", text, file=sys.stderr, flush=True)


@contextlib.contextmanager
def warnings_once() -> Iterator[None]:
    """Log each warning only once. A setting is checked here, on the ranks, and again for each run."""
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
    """A progress bar on a terminal. In a log file or a pipe, one line for each tenth of the work."""

    def __init__(self) -> None:
        self._is_terminal = sys.stderr.isatty()
        self._bar: tqdm | None = None
        self._logged_tenth = -1

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *_: object) -> None:
        self._close()

    def _close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def update(self, label: str, done: int, total: int, note: str = "") -> None:
        """A new `label` starts a new bar. A `total` of 0 is for work whose length is not known."""
        if self._bar is None or self._bar.desc != label:
            self._close()
            self._bar = self._new_bar(label, done, total)
            self._logged_tenth = -1
        self._bar.set_postfix_str(note, refresh=False)
        self._bar.update(done - self._bar.n)
        tenth = 10 * done // max(total, 1)
        if not self._is_terminal and tenth != self._logged_tenth:
            print(self._bar, file=sys.stderr, flush=True)
            self._logged_tenth = tenth

    def _new_bar(self, label: str, done: int, total: int) -> tqdm:
        bar = " |{bar}|" if self._is_terminal else ""
        counted = "{desc} {n}/{total}" + bar + " [{elapsed}<{remaining}{postfix}]"
        return tqdm(
            desc=label,
            initial=done,
            total=total,
            bar_format=counted if total else "{desc} ...",
            leave=False,
            miniters=0,
            mininterval=0,
            nrows=2,  # or tqdm hides the bar on a terminal that reports no size
            # In a log it only formats the lines. On stderr, tqdm would draw it again after each warning.
            file=sys.stderr if self._is_terminal else io.StringIO(),
            delay=0 if self._is_terminal else math.inf,
        )


Curves = Mapping[str, tuple[Sequence[float], Sequence[float]]]


def plot(path: Path, panels: Mapping[str, Curves], x_label: str) -> None:
    """Save a PNG with one panel for each y label; the panels hold the same named curves."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6 * len(panels) + 2, 4.5), layout="constrained")
    (all_axes,) = figure.subplots(1, len(panels), squeeze=False)
    for axes, (y_label, curves) in zip(all_axes, panels.items(), strict=True):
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
