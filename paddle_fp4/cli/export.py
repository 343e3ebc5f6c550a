"""The `export` command, a thin layer over `paddle_fp4.exporting`."""

from __future__ import annotations

import argparse
import contextlib
import signal
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from paddle_fp4.cli import display, inputs, installed, ranks
from paddle_fp4.config.errors import ConfigError

_CALIBRATION_TOKENS = 8192


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="a train folder, a Trainer's save or a Hugging Face name"
    )
    parser.add_argument("--output-dir", required=True, type=Path, metavar="DIR", help="a new or empty folder")
    parser.add_argument("--recipe", help="such as nvfp4_qat or fp8:skip=down_proj (default: as trained)")
    parser.add_argument(
        "--activations", action="store_true", help="add nvfp4 input scales, for FP4 tensor cores"
    )
    parser.add_argument(
        "--data", metavar="FILE", help="text to calibrate the input scales on (default: as trained)"
    )
    parser.add_argument(
        "--tokens",
        type=inputs.positive_int,
        metavar="N",
        help=f"tokens of --data to calibrate on (default: {_CALIBRATION_TOKENS})",
    )
    parser.add_argument(
        "--format",
        type=str.lower,
        choices=("compressed-tensors", "modelopt"),
        default="compressed-tensors",
        help="modelopt is for FastDeploy, and implies --activations (default: %(default)s)",
    )
    parser.add_argument(
        "--vllm", action="store_true", help="adapt an export that vLLM would otherwise refuse"
    )
    parser.add_argument(
        "--keep-adapter", action="store_true", help="write the quantized base and a PEFT adapter, unmerged"
    )
    parser.add_argument("--base", metavar="MODEL", help="a LoRA adapter's base model (default: as recorded)")
    parser.add_argument("--tokenizer", metavar="DIR", help="a folder to take the tokenizer from")
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier export in that folder")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


@contextlib.contextmanager
def _exit_on_sigterm() -> Iterator[None]:
    """Turn a scheduler's SIGTERM into SystemExit, so that half-written files are cleaned up."""
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before or signal.SIG_DFL)


def _calibrate(args: argparse.Namespace) -> Iterable[tuple[str, float]]:
    request = installed.locate_model(args.model, args.base)
    request |= {"data": inputs.rereadable(args.data), "tokens": args.tokens or _CALIBRATION_TOKENS}
    return ranks.run_task("calibration", request).items()


def execute(args: argparse.Namespace) -> None:
    """Write a model with its quantized weights, as a folder that transformers, vLLM or FastDeploy reads.

    The weights of fp4, nvfp4, nvfp4_qat and mxfp4 are packed in 4 bits. Those of fp8 and msamp are FP8.
    """
    if args.tokens and args.data is None:
        raise ConfigError(
            "--tokens limits the text of --data, which is not given. Add --data, or leave it out."
        )
    if args.data is not None:
        if not (args.activations or args.format == "modelopt"):
            raise ConfigError("--data calibrates the inputs' scales. Add --activations, or leave it out.")
        inputs.check_text(args.data)
    ranks.require("paddle", "cpu")
    for module in ("safetensors", "ml_dtypes", "tokenizers"):
        ranks.require(module, "nlp")
    from paddle_fp4 import exporting

    with _exit_on_sigterm(), display.Progress() as progress:
        summary = exporting.write(
            args.model,
            args.output_dir,
            args.recipe,
            base=args.base,
            tokenizer=args.tokenizer,
            vllm=args.vllm,
            overwrite=args.overwrite,
            activations=args.activations,
            format=args.format,
            keep_adapter=args.keep_adapter,
            calibrate=None if args.data is None else lambda: _calibrate(args),
            progress=lambda done, total: progress.update("layer", done, total),
        )
    if args.json:
        display.print_json(summary)
        return
    layers = ", ".join(f"{count} {kind}" for kind, count in summary["layers"].items())
    size, original = (display.size(summary[key]) for key in ("bytes", "unquantized_bytes"))
    size += f", against {original} in {summary['dtype']}"
    print(f"Wrote {summary['output_dir']}: {size}. Linear layers: {layers}.")
    if summary["adapter"]:
        print(f"That is the base model. Load it with the adapter in {summary['adapter']}.")
    for note in summary["notes"]:
        print(note)
