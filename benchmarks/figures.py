"""Draws the README's two figures from the manual's tables, where their numbers and methods stand.

python -m benchmarks.figures
"""

from __future__ import annotations

import statistics
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

DOCS = Path(__file__).resolve().parents[1] / "docs"
GREY, BLUE, LIGHT_BLUE = "#8a8f98", "#1f6fb2", "#8fc1e8"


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
    mean_head, means, *_ = read_table("performance.md", "speed over bf16")
    axes = new_axes("A linear's forward and backward, H100 80GB, commit 748dc8b", head[0], "speed over bf16")
    series = {"fp4": ("fp4", BLUE), "fp8": ("fp8 (mean only)", LIGHT_BLUE), "torchao": ("torchao FP8", GREY)}
    width = 0.3
    for i, (column, (label, colour)) in enumerate(series.items()):
        mean = float(means[mean_head.index(column)])
        bar = axes.bar(len(rows) + (i - 1) * width, mean, width, color=colour, label=label)
        axes.bar_label(bar, fmt="%.2f", fontsize=7)
        if column in head:
            speeds = [float(row[head.index("bf16")]) / float(row[head.index(column)]) for row in rows]
            axes.bar([j + (i - 1) * width / 2 for j in range(len(rows))], speeds, width, color=colour)
    axes.axhline(1, color="black", linewidth=0.8)
    labels = [*(row[0].replace(", ", "\n") for row in rows), "geometric\nmean"]
    axes.set_xticks(range(len(labels)), labels, fontsize=8)
    axes.set_ylim(0, 2)
    axes.legend(frameon=False, fontsize=8, loc="upper left", ncols=len(series))
    return axes


def plot_loss() -> Axes:
    head, *rows = read_table("recipes.md", "| step")
    columns = [i for i, name in enumerate(head) if name.startswith("step")]
    steps = [int(head[i].split()[1]) for i in columns]
    axes = new_axes("A 109M-parameter model on an H100, commit 748dc8b", "step", "validation loss")
    for row, colour in zip(rows, (GREY, BLUE, LIGHT_BLUE), strict=True):
        losses = [statistics.mean(map(float, row[i].split(","))) for i in columns]
        axes.plot(steps, losses, "o-", color=colour, label=f"{row[0]}{f': ends {row[-1]}' * bool(row[-1])}")
    axes.set_xticks(steps)
    axes.legend(frameon=False, fontsize=8)
    return axes


if __name__ == "__main__":
    (DOCS / "figures").mkdir(exist_ok=True)
    plot_speed().figure.savefig(DOCS / "figures" / "speed.png")
    plot_loss().figure.savefig(DOCS / "figures" / "loss.png")
