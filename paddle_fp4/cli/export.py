"""Write a model with its quantized weights, as a folder that transformers and vLLM read.

The format is compressed-tensors. nvfp4 and mxfp4 weights are packed; those of other recipes go as FP8.
"""

from __future__ import annotations

import argparse
import contextlib
import signal
import sys
from collections.abc import Iterator
from pathlib import Path

from paddle_fp4.cli import display, ranks


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="a train folder, a Trainer's save or a Hugging Face name"
    )
    parser.add_argument("--output-dir", required=True, type=Path, metavar="DIR", help="a new or empty folder")
    parser.add_argument("--recipe", help="such as nvfp4 or nvfp4:skip=down_proj (default: as trained)")
    parser.add_argument("--vllm", action="store_true", help="share scales as vLLM needs, which is not exact")
    parser.add_argument("--base", metavar="MODEL", help="a LoRA adapter's base model (default: as recorded)")
    parser.add_argument("--tokenizer", metavar="DIR", help="for a model that was saved without one")
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier export in that folder")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


@contextlib.contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """A scheduler ends a job with SIGTERM, on which Python would leave the half-written files behind."""
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before or signal.SIG_DFL)


def execute(args: argparse.Namespace) -> None:
    ranks.require("paddle", "cpu")
    for module in ("safetensors", "ml_dtypes", "tokenizers"):
        ranks.require(module, "nlp")
    from paddle_fp4 import exporting

    with _unwinding_on_sigterm(), display.Progress() as progress:
        summary = exporting.write(
            *(args.model, args.output_dir, args.recipe, args.base, args.tokenizer, args.vllm, args.overwrite),
            progress=lambda done, total: progress.update("layer", done, total, ""),
        )
    if args.json:
        display.print_json(summary)
        return
    layers = ", ".join(f"{count} {kind}" for kind, count in summary["layers"].items())
    print(f"Wrote {summary['output_dir']}: {display.size(summary['bytes'])}. Linear layers: {layers}.")
    for note in summary["notes"]:
        print(note)
