"""Run an unmodified PaddleNLP script, with the FP4 keys of its config and command line applied.

For several ranks, put this command where the script would go:
python -m paddle.distributed.launch --nproc_per_node 2 paddle-fp4 run script.py config.json
"""

from __future__ import annotations

import argparse
import runpy
import sys
from pathlib import Path
from typing import Any

from paddle_fp4.nlp import config, files, hooks
from paddle_fp4.nlp.errors import ConfigError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "script", type=Path, metavar="SCRIPT", help="a script that builds a PaddleNLP Trainer"
    )
    parser.add_argument("arguments", nargs=argparse.REMAINDER, metavar="ARGS", help="passed to the script")


def execute(args: argparse.Namespace) -> None:
    if not args.script.is_file():
        raise ConfigError(f"no script at {args.script}")
    _export_flags(args.arguments)
    reports = []

    def prepare_trainer(trainer: Any) -> None:
        from paddle_fp4.nlp.trainer import prepare

        reports.append(prepare(trainer))

    hooks.install(prepare_trainer)
    sys.argv = [str(args.script), *args.arguments]
    sys.path.insert(0, str(args.script.resolve().parent))
    try:
        runpy.run_path(str(args.script), run_name="__main__")
    except SystemExit as ending:
        if ending.code:
            raise
    if not reports and config.requested_recipe() is not None and not {"-h", "--help"} & set(args.arguments):
        raise ConfigError(
            f"FP4 was asked for, but {args.script} built no Trainer, so no layer was converted. "
            "Call paddle_fp4.convert(model) in the script."
        )


def _export_flags(arguments: list[str]) -> None:
    """The parser hook does this too, but only after the script has spent its time on imports."""
    from_config = {}
    if arguments and files.is_config(arguments[0]):
        from_config = config.split_config(files.read_config(arguments[0]))[0]
    config.export(from_config | config.split_arguments(arguments)[0])
    config.requested_recipe()
