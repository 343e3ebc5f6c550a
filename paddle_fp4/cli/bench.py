"""The `bench` command. `tasks/benchmark.py` does the timing, and this file prints the result."""

from __future__ import annotations

import argparse
from typing import Any

from paddle_fp4.cli import baseline, display, inputs, ranks
from paddle_fp4.config.errors import ConfigError
from paddle_fp4.config.options import BACKENDS
from paddle_fp4.core.settings import Settings

_SIZES = {
    "nproc": (1, "ranks"),
    "tokens": (1024, "rows of the input, over all ranks"),
    "hidden": (1024, "width of the input and the output"),
    "intermediate": (2816, "width between the two layers"),
    "repeats": (7, "timed steps; the median is reported"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for name, (default, text) in _SIZES.items():
        parser.add_argument(
            f"--{name}",
            type=inputs.positive_int,
            default=default,
            metavar="N",
            help=f"{text} (default: {default})",
        )
    parser.add_argument(
        "--recipes", default="off,fp8,fp4,mxfp4,nvfp4", metavar="LIST", help="default: %(default)s"
    )
    parser.add_argument("--backends", default="auto", metavar="LIST", help=f"any of {','.join(BACKENDS)}")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def execute(args: argparse.Namespace) -> None:
    """Time a training step of two linears on this machine, beside Paddle's own layers.

    On several ranks they are a sequence-parallel column and row pair.
    """
    request = {name: getattr(args, name) for name in _SIZES}
    variants = inputs.parse_recipes(args.recipes)
    request["variants"] = {label: baseline.keys_of_row(label, own, {}) for label, own in variants.items()}
    request["backends"] = args.backends.lower().replace(",", " ").split() or ["auto"]
    for backend in request["backends"]:
        for label, variant in request["variants"].items():
            inputs.recipe_of(variant | {"fp4_comm": backend})
            if backend not in ("auto", variant.get("fp4_comm", backend)):
                raise ConfigError(f"{label} and --backends {backend} name different backends. Keep one.")
    if args.nproc == 1 and request["backends"] != ["auto"]:
        raise ConfigError("one rank does not communicate. Pass --nproc 2 with --backends.")
    for name in ("tokens", "intermediate"):
        if request[name] % args.nproc:
            raise ConfigError(f"--{name} {request[name]} must be a multiple of --nproc {args.nproc}")
    result = ranks.run_task("benchmark", request, args.nproc)
    for row in result["rows"]:
        if row["backend"] == "auto":  # which leaves the choice to the recipe's text or the environment
            row["backend"] = Settings.parse(request["variants"][row["layers"]]).backend or "auto"
    if args.json:
        display.print_json(result)
    else:
        print(_describe(args, result))


def _describe(args: argparse.Namespace, result: dict[str, Any]) -> str:
    header = ["layers", "backend", "ms per step", "speed", "output SNR (dB)"]
    header += ["peak memory", "saved for backward", "sent"]
    rows = [
        [
            *(row["layers"], row["backend"] or "-", f"{row['milliseconds']:.1f}", f"{row['speed']:.2f}x"),
            "-" if row["snr_db"] is None else f"{row['snr_db']:.1f}",
            *(display.size(row[key]) for key in ("peak_bytes", "saved_bytes", "sent_bytes")),
        ]
        for row in result["rows"]
    ]
    return (
        f"Forward and backward of {args.tokens} x {args.hidden} x {args.intermediate} x {args.hidden}, "
        f"{result['dtype']}, {args.nproc} {result['device']} rank(s), median of {args.repeats}\n\n"
        + display.table(header, rows, text_columns=2)
    )
