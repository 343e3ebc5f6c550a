"""The `inspect` command. `tasks/inspection.py` does the measuring, and this file prints the result."""

from __future__ import annotations

import argparse
import json
import math
from pathlib import Path
from typing import Any

from paddle_fp4.cli import display, inputs, installed, ranks
from paddle_fp4.cli.tasks.advice import block_and_kind

_RECIPES = "fp4,fp4:compensate=0,fp4:clip=1,nvfp4,nvfp4_qat,mxfp4,fp8"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="a folder or Hugging Face name: a language model, a LoRA adapter or an export",
    )
    parser.add_argument("--base", metavar="MODEL", help="an adapter's base model (default: as recorded)")
    parser.add_argument(
        "--reference", metavar="MODEL", help="the model to measure KL from (default: MODEL unquantized)"
    )
    parser.add_argument("--data", metavar="FILE", help="text (default: Python's language reference)")
    parser.add_argument("--recipes", metavar="LIST", help=f"default: {_RECIPES}")
    parser.add_argument(
        "--tokens", type=inputs.positive_int, metavar="N", help="tokens of the text to use (default: 512)"
    )
    parser.add_argument(
        "--budget",
        type=_share,
        default=0.3,
        metavar="SHARE",
        help="share of the FLOPs that may stay unquantized (default: 0.3)",
    )
    parser.add_argument(
        "--top", type=inputs.positive_int, default=5, metavar="N", help="blocks and layers shown (default: 5)"
    )
    parser.add_argument(
        "--plot", type=Path, metavar="PNG", help="save the loss by depth and kind as a picture"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace that picture if it exists")
    parser.add_argument("--json", action="store_true", help="print the result, with every layer, as JSON")


def _share(text: str) -> float:
    try:
        share = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        share = math.nan
    if not 0 <= share < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a share below 1, such as 0.3 or 30%")
    return share


def execute(args: argparse.Namespace) -> None:
    """Show how much each recipe raises a model's loss, and which layers to keep unquantized.

    Layers are ranked under the first recipe, by the loss that leaving them unquantized recovers per FLOP.
    For an export it shows the loss that a server would have.
    """
    variants = inputs.parse_recipes(_RECIPES if args.recipes is None else args.recipes)
    variants.pop("off", None)  # It is always the baseline.
    inputs.check_plot_path(args.plot, args.overwrite)
    inputs.check_text(args.data)
    request = installed.locate_model(args.model, args.base, takes_experts=False)
    request |= {
        "variants": variants,
        "tokens": args.tokens,
        "budget": args.budget,
        "asks_for_recipes": bool(args.plot or (args.recipes and variants)),
        "data": inputs.rereadable(args.data),
        "reference": args.reference and installed.locate_model(args.reference, None),
    }
    result = ranks.run_task("inspection", request)
    first = next(iter(variants), "off")
    in_order = list(result["layers"])
    result["layers"].sort(key=lambda layer: _worst_first(layer["snr_db"].get(first, 0)))
    if args.json:
        display.print_json(result)
    elif "served" in result:
        print(_as_served(result, args.reference))
    else:
        sections = [*_losses(result), *_ranking(result, first, args.top), *_suggestion(result, first)]
        print("\n\n".join(sections))
    if args.plot:
        _plot(args.plot, in_order, first)


def _worst_first(snr: float) -> float:
    return -math.inf if math.isnan(snr) else snr


def _as_served(result: dict[str, Any], reference: str | None) -> str:
    row, served = result["recipes"]["off"], result["served"]
    lines = [f"Loss on {result['tokens']} tokens, as served: {row['loss']:.3f}"]
    if reference:
        lines.append(f"KL from {reference}: {row['kl']:.3f}")
    if served["quantized_inputs"]:
        lines.append(
            f"The inputs of {served['quantized_inputs']} layers are quantized, under their stored scales."
        )
    if served["adapted_layers"]:
        lines.append(f"The export's adapter is added to {served['adapted_layers']} layers.")
    return "\n".join(lines)


def _losses(result: dict[str, Any]) -> list[str]:
    baseline = result["recipes"]["off"]["loss"]
    rows = [
        [label, f"{row['loss']:.3f}", f"{row['loss'] - baseline:+.3f}", f"{row['kl']:.3f}"]
        + [f"{row[key]:.1f}" if key in row else "-" for key in ("median_snr_db", "worst_snr_db")]
        for label, row in result["recipes"].items()
    ]
    header = ["recipe", "loss", "change", "KL", "median SNR (dB)", "worst SNR (dB)"]
    return [f"Loss on {result['tokens']} tokens", display.table(header, rows)]


def _ranking(result: dict[str, Any], recipe: str, top: int) -> list[str]:
    if "kinds" not in result:
        return []

    def table(title: str, groups: list[dict[str, Any]]) -> str:
        shares = [(group["name"], group["loss_share"], group["flops_share"]) for group in groups]
        rows = [[name, f"{loss:.1%}", f"{flops:.1%}", f"{loss / flops:.1f}"] for name, loss, flops in shares]
        return display.table([title, "recovers", "FLOPs", "ratio"], rows)

    layers = sorted(result["layers"], key=lambda layer: -layer["loss_share"] / layer["flops_share"])
    return [
        f"Under {recipe}: the estimated share of the added loss that skipping recovers, and its FLOPs",
        table("kind", result["kinds"]),
        table("block", result["blocks"][:top]),
        table("layer", layers[:top]),
    ]


def _suggestion(result: dict[str, Any], recipe: str) -> list[str]:
    if "suggestion" not in result:
        if "kinds" not in result:
            return []
        if result["recipes"][recipe]["loss"] <= result["recipes"]["off"]["loss"]:
            return [f"{recipe} costs no loss on this text, so no layer need be skipped."]
        return ["No further kind or block fits in the budget. Raise --budget."]
    found = result["suggestion"]
    off, before, after = (found["losses"][key] for key in ("off", "recipe", "suggestion"))
    text = (
        f"the next {found['tokens']} tokens" if found["unseen"] else "the same tokens (the text has no more)"
    )
    verdict = "They do not help there"
    if before > max(off, after):
        verdict = f"That recovers {(before - after) / (before - off):.0%} of the added loss"
    return [
        f"These config lines leave {found['flops_share']:.1%} of the linears' FLOPs unquantized:",
        "\n".join(f'  "{key}": {json.dumps(value)},' for key, value in found["keys"].items()),
        f"On {text} the loss is {off:.3f} unquantized, {before:.3f} under {recipe} and {after:.3f} with "
        f"these lines.\n{verdict}.",
    ]


def _plot(path: Path, layers: list[dict[str, Any]], recipe: str) -> None:
    from matplotlib.colors import PowerNorm
    from matplotlib.figure import Figure

    cells = {block_and_kind(layer["name"]): 100 * layer.get("loss_share", 0) for layer in layers}
    blocks, kinds = (list(dict.fromkeys(names)) for names in zip(*cells, strict=True))
    grid = [[cells[block, kind] for block in blocks] for kind in kinds]
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    axes = figure.subplots()
    # A square root keeps the ordinary layers visible beside the few large ones.
    image = axes.imshow(grid, aspect="auto", cmap="YlOrRd", norm=PowerNorm(0.5, vmin=0))
    axes.set(xlabel="block", title=f"Where {recipe} loses", yticks=range(len(kinds)), yticklabels=kinds)
    axes.locator_params("x", integer=True)
    figure.colorbar(image, label="share of the added loss (%)")
    display.save(figure, path)
