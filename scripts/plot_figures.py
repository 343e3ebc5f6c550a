"""Draws the README's two figures from the manual's tables, where their numbers and methods stand.

python -m scripts.plot_figures
"""

from __future__ import annotations

import statistics
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

DOCS = Path(__file__).resolve().parents[1] / "docs"
COLOURS = ("#8a8f98", "#1f6fb2", "#8fc1e8")


def read_table(page: str, first_heading: str) -> list[list[str]]:
    """Return the head and the rows of the table whose head starts so."""
    tables = (DOCS / page).read_text().replace("`", "").replace("*", "").split("\n\n")
    head, _, *rows = next(table for table in tables if table.startswith(f"| {first_heading}")).splitlines()
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in (head, *rows)]


def new_axes(title: str, x: str, y: str) -> Axes:
    axes = Figure(figsize=(5.6, 3.6), dpi=130, layout="constrained").subplots()
    axes.set_title(title, fontsize=10, loc="left")
    axes.set(xlabel=x, ylabel=y)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def plot_speed() -> Axes:
    head, *rows = read_table("performance.md", "tokens, in, out")
    rows = [row for row in rows if row[0][0].isdigit()]
    axes = new_axes("A linear's forward and backward on an H100, commit 748dc8b", head[0], "speed over bf16")
    names = {"torchao": "torchao FP8", "fp4": "fp4", "prototype": "prototype of today's fp4"}
    for i, (column, name) in enumerate(names.items()):
        speeds = [float(row[head.index("bf16")]) / float(row[head.index(column)]) for row in rows]
        label = f"{name}: {statistics.geometric_mean(speeds):.2f}"
        axes.bar([j + (i - 1) * 0.28 for j in range(len(rows))], speeds, 0.26, color=COLOURS[i], label=label)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xticks(range(len(rows)), [row[0].replace(", ", "\n") for row in rows], fontsize=8)
    axes.set_ylim(0, 2.2)
    axes.legend(frameon=False, fontsize=8, loc="upper left")
    return axes


def plot_loss() -> Axes:
    head, *rows = read_table("recipes.md", "| step")
    columns = [i for i, name in enumerate(head) if name.startswith("step")]
    steps = [int(head[i].split()[1]) for i in columns]
    axes = new_axes("A 109M-parameter model on an H100, commit 748dc8b", "step", "validation loss")
    for row, colour in zip(rows, COLOURS, strict=True):
        losses = [statistics.mean(map(float, row[i].split(","))) for i in columns]
        axes.plot(steps, losses, "o-", color=colour, label=f"{row[0]}{f': ends {row[-1]}' * bool(row[-1])}")
    axes.set_xticks(steps)
    axes.legend(frameon=False, fontsize=8)
    return axes


if __name__ == "__main__":
    (DOCS / "figures").mkdir(exist_ok=True)
    plot_speed().figure.savefig(DOCS / "figures" / "speed.png")
    plot_loss().figure.savefig(DOCS / "figures" / "loss.png")
