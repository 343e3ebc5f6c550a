"""The `paddle-fp4` command.

Each command checks its input here, without Paddle, so that mistakes are reported at once. The work then runs
in worker processes: `ranks` starts them, and `tasks/` has what they do.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

from paddle_fp4.cli.display import warnings_once
from paddle_fp4.config.errors import ConfigError
from paddle_fp4.version import __version__

__all__ = ["main"]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}. See `{self.prog} --help`.")


def _build_parser() -> argparse.ArgumentParser:
    # Imported here because worker processes import this package too, and need none of the commands.
    from paddle_fp4.cli import bench, compare, doctor, export, inspect, stock_scripts, train

    parser = _Parser(prog="paddle-fp4", description="FP4 training for PaddlePaddle.")
    parser.add_argument("--version", action="version", version=f"paddle-fp4 {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)

    def add(name: str, execute: Callable[[argparse.Namespace], int | None]) -> argparse.ArgumentParser:
        """The docstring of `execute` is the command's help."""
        summary = (execute.__doc__ or "").partition("\n")[0]
        command = commands.add_parser(name, help=summary, description=execute.__doc__, allow_abbrev=False)
        command.set_defaults(execute=execute)
        return command

    train.add_arguments(add("train", train.execute))
    compare.add_arguments(add("compare", compare.execute))
    stock_scripts.add_run_arguments(add("run", stock_scripts.run))
    add("enable", stock_scripts.enable)
    add("disable", stock_scripts.disable)
    inspect.add_arguments(add("inspect", inspect.execute))
    export.add_arguments(add("export", export.execute))
    doctor.add_arguments(add("doctor", doctor.execute))
    bench.add_arguments(add("bench", bench.execute))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status: 2 for bad input, 1 for any other failure."""
    from paddle_fp4.cli.ranks import WorkerError

    try:
        parser = _build_parser()
        args, extra = parser.parse_known_args(argv)
        if "overrides" in args:  # `train` and `compare` take any config key as --key value.
            args.overrides = extra
        elif extra:
            parser.error(f"unrecognized arguments: {' '.join(extra)}")
        with warnings_once():
            return args.execute(args) or 0
    except (ConfigError, WorkerError, OSError) as error:
        print("paddle-fp4: error:", " ".join(str(error).split()), file=sys.stderr)
        return 2 if isinstance(error, ConfigError) else 1
    except KeyboardInterrupt:
        print("paddle-fp4: interrupted", file=sys.stderr)
        return 130
