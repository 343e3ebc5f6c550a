"""The `train` command."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from paddle_fp4.cli import checkpoints, display, jobs, results
from paddle_fp4.config.errors import ConfigError
from paddle_fp4.config.keys import of_recipe_argument
from paddle_fp4.config.options import merge_keys
from paddle_fp4.config.parsers import RECIPES, as_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    names = ", ".join(RECIPES)
    parser.add_argument("--recipe", metavar="NAME", help=f"{names}; or as in fp4:dge=0 (default: fp4)")
    jobs.add_arguments(parser)
    parser.add_argument(
        "--resume",
        nargs="?",
        const=True,
        metavar="FOLDER",
        help="continue from a checkpoint, or from a run's newest (default: the run in --output-dir)",
    )


def execute(args: argparse.Namespace) -> int:
    """Train a PaddleNLP language model in FP4.

    Any key of the config, a Trainer argument or an FP4 flag, may follow as `--key value`.
    """
    keys = jobs.read_keys(args)
    if args.recipe is not None:
        keys = merge_keys(keys, of_recipe_argument(args.recipe))
    if args.resume is not None:
        jobs.check_path("--resume", args.resume)
    request = args.resume or jobs.switch_or_text(keys.get("resume_from_checkpoint", False))
    if request is True and not keys.get("output_dir"):
        raise ConfigError("--resume needs the run's folder: pass --resume FOLDER, or --output-dir FOLDER.")
    resume_folder = Path(request).expanduser() if isinstance(request, str) else None
    if resume_folder is not None and results.checkpoints(resume_folder):
        keys.setdefault("output_dir", resume_folder)
    folder = jobs.output_folder(keys, "train")
    with results.locked(folder):
        checkpoint = (
            checkpoints.find_checkpoint(resume_folder or folder, keys.get("max_steps")) if request else None
        )
        (summary,) = jobs.run([jobs.make(keys, folder, checkpoint, can_resume=True)], folder)
    if args.json:
        display.print_json(summary)
    else:
        print(describe(summary))
    return 0 if summary["weights_are_finite"] else 1


def describe(summary: dict[str, Any]) -> str:
    """A run's summary as the lines that `train` prints."""
    degrees = {kind: degree for kind, degree in summary["degrees"].items() if degree > 1}
    scope = " on the first rank" if degrees.keys() - {"data", "sharding"} else ""
    model = f"{summary['model']}, {display.count(summary['parameters'])} parameters{scope}"
    if summary["trainable_parameters"] < summary["parameters"]:
        model += f", {display.count(summary['trainable_parameters'])} of them trained"
    recipe = f"{summary['recipe']}, in {summary['converted_layers']} layers"
    recipe += " of the first stage" if "pipeline" in degrees else ""
    options = ", ".join(f"{key}={as_text(value)}" for key, value in summary["options"].items())
    steps = summary["loss_steps"]
    rows = {
        "model": model,
        "device": ", ".join([summary["device"], *(f"{kind} parallel {n}" for kind, n in degrees.items())]),
        "recipe": recipe + (f" ({options})" if options else ""),
        "loss": f"{summary['loss']:.4f} at step {summary['steps']}"
        + (f" (mean of the last {steps} steps)" if steps > 1 else ""),
        "held-out loss": _with_before(summary, "held_out_loss"),
        **({"held-out KL": _with_before(summary, "held_out_kl")} if "held_out_kl" in summary else {}),
        "tokens per second": f"{summary['tokens_per_second']:,.0f}",
        "peak memory": display.size(summary["peak_bytes"]) if "peak_bytes" in summary else "not recorded",
        "saved for backward": _compared_with(
            summary["saved_bytes"], "unconverted", summary["saved_unconverted_bytes"]
        ),
        "sent per step": _sent(summary),
        "bytes per parameter": f"{summary['bytes_per_parameter']:.1f} (weight, gradient and optimizer state)",
        "results": summary["output_dir"],
    }
    return "\n".join(f"{name:<21}{value}" for name, value in rows.items())


def _sent(summary: dict[str, Any]) -> str:
    if "sent_bytes" not in summary:
        return "not recorded"
    sent = _compared_with(summary["sent_bytes"], "bf16", summary["sent_bf16_bytes"])
    return f"{sent}, by {' and '.join(summary['backends'])}" if summary["backends"] else sent


def _with_before(summary: dict[str, Any], key: str) -> str:
    before = summary.get(f"{key}_before")
    return f"{summary[key]:.4f}" + ("" if before is None else f" (before: {before:.4f})")


def _compared_with(nbytes: int, name: str, other: int) -> str:
    if not other:
        return "none"
    return f"{display.size(nbytes)} ({name}: {display.size(other)}, {nbytes / other:.0%})"
