"""The `compare` command."""

from __future__ import annotations

import argparse
import contextlib
import re
from pathlib import Path
from typing import Any

import numpy as np

from paddle_fp4.cli import baseline, display, inputs, jobs, ownership, ranks, results
from paddle_fp4.config.errors import ConfigError
from paddle_fp4.config.parsers import RECIPE_OPTIONS

_RECIPE_KEYS = {"fp4_recipe", *(f"fp4_{option}" for option in RECIPE_OPTIONS)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--recipes",
        default="off,fp4",
        metavar="LIST",
        help="such as off,fp4,fp4:dge=0 (default: %(default)s)",
    )
    jobs.add_arguments(parser)


def execute(args: argparse.Namespace) -> int:
    """Train the same run under several recipes, and show their losses as a table and a plot.

    It takes the config and options of `train`. The first recipe is the baseline.
    """
    variants = inputs.parse_recipes(args.recipes)
    keys = jobs.read_keys(args)
    ranks.require("matplotlib", "nlp")
    if jobs.switch_or_text(keys.get("resume_from_checkpoint", False)):
        raise ConfigError("compare starts every run from the beginning: remove resume_from_checkpoint")
    folder = jobs.output_folder(keys, "compare")
    plot = folder / "loss.png"
    with contextlib.ExitStack() as locks:
        locks.enter_context(results.locked(folder))
        if plot.exists() and not any(map(ownership.is_run, folder.iterdir())):
            raise ConfigError(f"{plot} exists, and compare did not make it. Choose another --output-dir.")
        inputs.check_plot_path(plot, keys["overwrite_output_dir"])
        runs = []
        for label, variant in variants.items():
            run_folder = folder / re.sub("[:/]", "_", label)
            locks.enter_context(results.locked(run_folder))
            runs.append(jobs.make(baseline.keys_of_row(label, variant, keys), run_folder) | {"label": label})
        checks = _checks(runs)
        summaries = dict(zip(variants, jobs.run([*checks, *runs], folder)[len(checks) :], strict=True))
        _plot(plot, summaries)
    if args.json:
        display.print_json({"runs": summaries, "plot": str(plot)})
    else:
        print(f"{_table(summaries)}\n\nLoss curves: {plot}")
    return 0 if all(summary["weights_are_finite"] for summary in summaries.values()) else 1


def _checks(runs: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Jobs that only set up the later runs, so that a key that does not fit the model is refused first.

    That loads the model once more, so a run that differs from the first only in its recipe gets none.
    """

    def other_keys(run: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in run["flags"].items() if key not in _RECIPE_KEYS}

    return [run | {"check_only": True} for run in runs if other_keys(run) != other_keys(runs[0])]


def _table(summaries: dict[str, dict[str, Any]]) -> str:
    baseline_label, first = next(iter(summaries.items()))
    change = f"vs {baseline_label}"
    header = ["recipe", "loss", change, "held-out loss", change, "tokens/s"]
    header += [
        "peak memory",
        change,
        "saved for backward",
        "of unconverted",
        "sent per step",
        "bytes per parameter",
    ]
    rows = []
    for label, summary in summaries.items():
        row = [label]
        for key in ("loss", "held_out_loss"):
            row += [
                f"{summary[key]:.4f}",
                f"{summary[key] / first[key] - 1:+.2%}" if first[key] else "-",
            ]
        saved, peak = summary["saved_bytes"], summary["peak_bytes"]
        row += [f"{summary['tokens_per_second']:,.0f}", display.size(peak)]
        row += [f"{peak / first['peak_bytes'] - 1:+.1%}", display.size(saved)]
        row += [f"{saved / summary['saved_unconverted_bytes']:.0%}", _sent(summary)]
        rows.append([*row, f"{summary['bytes_per_parameter']:.1f}"])
    return display.table(header, rows)


def _sent(summary: dict[str, Any]) -> str:
    return display.size(summary["sent_bytes"]) if "sent_bytes" in summary else "not recorded"


def _plot(path: Path, summaries: dict[str, dict[str, Any]]) -> None:
    curves = {}
    for label, summary in summaries.items():
        rows = list(results.read_lines(Path(summary["output_dir"], results.METRICS)))
        curves[label] = ([row["step"] for row in rows], [row["loss"] for row in rows])
    # The runs see the same batches, so the gap to the baseline is far less noisy than the curves.
    baseline_label = next(iter(curves))
    _, first = curves[baseline_label]
    gaps = {label: (steps, np.subtract(losses, first).tolist()) for label, (steps, losses) in curves.items()}
    display.plot(path, {"training loss": curves, f"loss minus that of {baseline_label}": gaps}, "step")
