"""The `paddle-fp4` command. Its modules import Paddle only in worker processes, so bad input fails fast."""

from __future__ import annotations

import argparse
import importlib
import sys
from collections.abc import Sequence
from typing import NoReturn

from paddle_fp4.cli.display import warnings_once
from paddle_fp4.config.errors import ConfigError
from paddle_fp4.version import __version__

__all__ = ["main"]

_COMMANDS = ("train", "compare", "run", "enable", "disable", "inspect", "export", "doctor", "bench")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}. See `{self.prog} --help`.")


def _build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="paddle-fp4", description="FP4 training for PaddlePaddle.")
    parser.add_argument("--version", action="version", version=f"paddle-fp4 {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name in _COMMANDS:
        module = importlib.import_module(f"{__name__}.{name}")
        summary = (module.__doc__ or "").partition("\n")[0]
        command = commands.add_parser(name, help=summary, description=module.__doc__, allow_abbrev=False)
        command.set_defaults(execute=module.execute)
        module.add_arguments(command)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    from paddle_fp4.cli.ranks import WorkerError

    try:
        parser = _build_parser()
        args, extra = parser.parse_known_args(argv)
        if "overrides" in args:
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
