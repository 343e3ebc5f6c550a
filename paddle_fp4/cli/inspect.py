"""Show a model's loss under each recipe, and each layer's signal-to-noise ratio, worst first.

A layer's SNR compares its quantized product with the exact one, on the unquantized model's activations.
"""

from __future__ import annotations

import argparse
import math
from pathlib import Path
from typing import Any

from paddle_fp4.cli import display, inputs, ranks
from paddle_fp4.nlp import hub

_RECIPES = "fp4,fp4:compensate=0,fp4:clip=1,nvfp4,mxfp4,fp8"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a folder or Hugging Face name: Llama, Qwen2 or GPT")
    parser.add_argument("--data", metavar="FILE", help="text (default: Python's language reference)")
    parser.add_argument("--recipes", default=_RECIPES, metavar="LIST", help="default: %(default)s")
    parser.add_argument(
        "--tokens", type=inputs.positive_int, metavar="N", help="from the text's start (default: 512)"
    )
    parser.add_argument(
        "--top", type=inputs.positive_int, default=15, metavar="N", help="layers shown (default: 15)"
    )
    parser.add_argument("--plot", type=Path, metavar="PNG", help="save every layer's SNR as a picture")
    parser.add_argument("--overwrite", action="store_true", help="replace that picture if it exists")
    parser.add_argument("--json", action="store_true", help="print the result, with every layer, as JSON")


def execute(args: argparse.Namespace) -> None:
    variants = inputs.parse_recipes(args.recipes)
    variants.pop("off", None)  # It is always the baseline.
    ranks.require("paddlenlp", "nlp")
    inputs.check_plot_path(args.plot, args.overwrite)
    inputs.check_text(args.data)
    request = {"model": hub.find_model(args.model), "data": args.data, "tokens": args.tokens}
    result = ranks.run_task("inspection", request | {"variants": variants})
    if variants:
        first = next(iter(variants))
        result["layers"].sort(key=lambda layer: _worst_first(layer["snr_db"][first]))
    if args.json:
        display.print_json(result)
    else:
        print(_describe(result, args.top))
    if args.plot:
        snrs = {label: [layer["snr_db"][label] for layer in result["layers"]] for label in variants}
        curves = {label: (range(len(v)), sorted(v, key=_worst_first)) for label, v in snrs.items()}
        display.plot(args.plot, {"SNR of the output (dB)": curves}, "linear layers, worst first")


def _worst_first(snr: float) -> float:
    return -math.inf if math.isnan(snr) else snr


def _describe(result: dict[str, Any], top: int) -> str:
    baseline = result["recipes"]["off"]["loss"]
    rows = [
        [label, f"{row['loss']:.3f}", f"{row['loss'] - baseline:+.3f}"]
        + [f"{row[key]:.1f}" if key in row else "-" for key in ("median_snr_db", "worst_snr_db")]
        for label, row in result["recipes"].items()
    ]
    parts = [
        f"Loss on {result['tokens']} tokens",
        display.table(["recipe", "loss", "change", "median SNR (dB)", "worst SNR (dB)"], rows),
    ]
    labels = list(result["recipes"])[1:]
    if labels:
        layers = result["layers"][:top]
        rows = [[layer["name"], *(f"{layer['snr_db'][label]:.1f}" for label in labels)] for layer in layers]
        parts += [f"SNR in dB: the worst {len(layers)} of {len(result['layers'])} layers under {labels[0]}"]
        parts += [display.table(["layer", *labels], rows)]
    return "\n\n".join(parts)
