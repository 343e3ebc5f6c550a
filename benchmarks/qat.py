"""Measure what NVFP4 costs SmolLM2-135M-Instruct, and how much of it fine-tuning wins back.

Usage: python -m benchmarks.qat [--output-dir DIR] [options of `train`]
It trains once from a teacher and once on labels, and exits with 1 if a goal is missed.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import paddle

import paddle_fp4 as fp4
from benchmarks.tables import print_header, print_row
from benchmarks.timing import wall_clock
from paddle_fp4.cli.installed import locate_model
from paddle_fp4.cli.tasks.inference import InferenceModel
from paddle_fp4.nn.divergence import mean_divergence

MODEL, TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 512
CONFIG = Path(__file__).parents[1] / "examples/distill.json"
GPL = Path("/usr/share/common-licenses/GPL-3")
PAGE = " ".join(topics["execmodel"].split())
TRAINING_CHARACTERS = 100_000  # More would lengthen the evaluations, and the run would not get to read it.
# Pairs are for the GPL and the page.
WEIGHT_KL_GOALS, WON_BACK_GOALS, SIZE_GOAL, MINUTES_GOAL = (0.20, 0.18), (0.25, 0.5), 120e6, 20


def run(*words: object) -> Any:
    # Importing Paddle has set this to 1, and the commands would take every core.
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    command = [sys.executable, "-m", "paddle_fp4", *map(str, words), "--json"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True, env=environment).stdout)


def unseen_text() -> str:
    """The start of Python's reference, without any paragraph of the page."""
    paragraphs = dict.fromkeys(part for text in topics.values() for part in text.split("\n\n"))
    return "\n\n".join(part for part in paragraphs if " ".join(part.split()) not in PAGE)[
        :TRAINING_CHARACTERS
    ]


class Table:
    """Each model's loss on the two texts, and its KL divergence from the first row's model."""

    def __init__(self) -> None:
        encode = InferenceModel(locate_model(MODEL, None)).tokenizer.encode
        self._texts = [paddle.to_tensor(encode(text)[:TOKENS]) for text in (GPL.read_text(), PAGE)]
        self._original: list[paddle.Tensor] = []
        print_header("What NVFP4 costs", ["loss, KL", "GPL", "Python"])

    @paddle.no_grad()
    def add(self, title: str, name: object, recipe: str, **weights: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the losses and the KLs. `weights` are options with which to round those beforehand."""
        model = InferenceModel(locate_model(str(name), None)).build(TOKENS)
        for layer in model.sublayers():
            if weights and isinstance(layer, paddle.nn.Linear):
                layer.weight.set_value(fp4.fake_quantize(layer.weight.T, "nvfp4", **weights).T.contiguous())
        fp4.convert(model, recipe)
        model.eval()
        logits = [model(text[None], return_dict=True).logits[0, :-1] for text in self._texts]
        self._original = self._original or logits
        cells = [
            (
                paddle.nn.functional.cross_entropy(ours, text[1:]).item(),
                mean_divergence(ours, paddle.arange(len(ours)), original.gather).item(),
            )
            for ours, original, text in zip(logits, self._original, self._texts, strict=True)
        ]
        print_row([title, *(f"{loss:.3f}, {kl:.3f}" for loss, kl in cells)])
        losses, divergences = np.transpose(cells)
        return losses, divergences


def measure(folder: Path, options: list[str]) -> list[str]:
    """Print the table, and return the goals that were missed."""
    (text := folder / "train.txt").write_text(unseen_text())
    table, won, minutes = Table(), {}, {}
    original, _ = table.add("unquantized", MODEL, "off")
    table.add("weights only, as `nvfp4` rounds them", MODEL, "off", granularity="tile")
    _, weights_kl = table.add("weights only, as `nvfp4_qat` does", MODEL, "off", scaling="mse")
    # The recipe finds no better scale for weights that are rounded already.
    rounded, _ = table.add("plain 1 x 16 blocks, with activations", MODEL, "nvfp4_qat", scaling="pow2")
    table.add("`nvfp4_qat`, untrained", MODEL, "nvfp4_qat")
    for name, distill in (("distilled", "true"), ("on labels", "false")):
        arguments = ["--data", text, "--fp4_distill", distill, "--output-dir", folder / name, *options]
        minutes[name] = wall_clock(partial(run, "train", CONFIG, *arguments)) / 60e3
        losses, _ = table.add(f"{name}, in {minutes[name]:.1f} minutes", folder / name, "nvfp4_qat")
        won[name] = (rounded - losses) / (rounded - original)
    for name, shares in won.items():
        print(f"Won back from plain blocks, {name}: {shares[0]:.0%} and {shares[1]:.0%}.")
    export = run("export", folder / "distilled", "--activations", "--output-dir", folder / "served")
    print(f"The export has {export['bytes'] / 1e6:.1f} MB.", *export["notes"])
    goals = {
        "the weights' KL": all(weights_kl <= WEIGHT_KL_GOALS),
        "the share won back": all(won["distilled"] >= WON_BACK_GOALS),
        "the time": minutes["distilled"] <= MINUTES_GOAL,
        "the size": export["bytes"] < SIZE_GOAL,
    }
    return [name for name, is_met in goals.items() if not is_met]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--output-dir", type=Path, help="keep the runs in this new folder")
    arguments, options = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.output_dir or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        if missed := measure(folder, options):
            sys.exit(f"Missed: {', '.join(missed)}.")


if __name__ == "__main__":
    main()
