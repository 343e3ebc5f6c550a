"""Train `paddle-fp4 compare`'s small Llama under several recipes and seeds, and print their costs in loss.

Usage: python -m benchmarks.loss [--recipes off,fp8] [--seeds 0,1,2,3] [options of `compare`]
The first recipe is the baseline. It exits with 1 if a recipe's mean over the seeds is beyond its limit.
For the 8-bit wire: --recipes fp4:wire=16,fp4:wire=8 --nproc 2
"""

from __future__ import annotations

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

from benchmarks.tables import print_table

# On the final and on the held-out loss, relative to `off`.
LIMITS = {"fp8": 0.01, "fp4": 0.03, "nvfp4": 0.03, "mxfp4": 0.06}
LOSSES = {"loss": "final", "held_out_loss": "held-out"}


def compare(recipes: str, seed: str, options: list[str]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "paddle_fp4", "compare", "--recipes", recipes, "--seed", seed]
        command += ["--json", "--output-dir", folder, *options]
        runs = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)["runs"]
    print(
        f"seed {seed}:", {name: [run[key] for key in LOSSES] for name, run in runs.items()}, file=sys.stderr
    )
    return runs


def held_out_rows(by_seed: list[dict[str, Any]]) -> Iterator[list[str]]:
    for recipe in by_seed[0]:
        losses = [runs[recipe]["held_out_loss"] for runs in by_seed]
        spread = f"{statistics.stdev(losses):.4f}" if len(losses) > 1 else "-"
        each = ", ".join(f"{loss:.4f}" for loss in losses)
        yield [f"`{recipe}`", each, f"{statistics.fmean(losses):.4f}", spread]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--recipes", default=",".join(["off", *LIMITS]))
    parser.add_argument("--seeds", default="42,0,1,2")
    parser.add_argument("--steps", default="150")
    arguments, options = parser.parse_known_args()
    options += ["--steps", arguments.steps]
    by_seed = [compare(arguments.recipes, seed, options) for seed in arguments.seeds.split(",")]
    baseline, *others = by_seed[0]
    rows, missed = [], []
    for recipe in others:
        for key, name in LOSSES.items():
            gaps = [runs[recipe][key] / runs[baseline][key] - 1 for runs in by_seed]
            mean = statistics.fmean(gaps)
            rows.append([f"`{recipe}`", name, ", ".join(f"{gap:+.1%}" for gap in gaps), f"{mean:+.2%}"])
            if baseline == "off" and recipe in LIMITS and not abs(mean) <= LIMITS[recipe]:
                missed.append(f"{recipe}'s {name} loss is not within {LIMITS[recipe]:.0%} of off's.")
    print_table(
        "Each recipe's cost in loss", ["recipe", "loss", f"against `{baseline}`, by seed", "mean"], rows
    )
    print_table("Held-out loss", ["recipe", "by seed", "mean", "standard deviation"], held_out_rows(by_seed))
    sys.exit("\n".join(missed) or None)


if __name__ == "__main__":
    main()
