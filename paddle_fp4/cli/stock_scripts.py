"""`run`, `enable` and `disable`: the commands that give the FP4 keys to an unmodified training script."""

from __future__ import annotations

import argparse
import runpy
import sys
from pathlib import Path

from paddle_fp4.config import keys, options
from paddle_fp4.config.errors import ConfigError
from paddle_fp4.core.settings import Settings
from paddle_fp4.integrations import startup
from paddle_fp4.integrations.script import hook


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("script", type=Path, metavar="SCRIPT", help="a script that builds a Trainer")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, metavar="ARGS", help="passed to the script")


def run(args: argparse.Namespace) -> None:
    """Run an unmodified training script, with the FP4 keys of its config and command line applied.

    For several ranks, put this command where the script would go:
    python -m paddle.distributed.launch --nproc_per_node 2 paddle-fp4 run script.py config.json
    """
    if not args.script.is_file():
        raise ConfigError(f"no script at {args.script}")
    # Checked now: the script's parser gets to them only after its imports.
    given = keys.of_command_line(args.arguments)
    Settings.parse(given)
    options.share_with_paddlenlp(given)
    hook().activate()
    hook().given.expect(options.with_environment(given))
    sys.argv = [str(args.script), *args.arguments]
    sys.path.insert(0, str(args.script.resolve().parent))
    try:
        with options.script_started_with(given):
            runpy.run_path(str(args.script), run_name="__main__")
    except SystemExit as ending:
        if ending.code:
            raise
    if not {"-h", "--help"} & set(args.arguments):
        hook().check_keys_were_taken()


def enable(args: argparse.Namespace) -> None:
    """Let PaddleNLP and PaddleFormers in this environment take the FP4 keys, from their usual launch line.

    It writes one .pth file into site-packages. A run with no FP4 key or FLAGS_FP4_* variable is not changed.
    """
    startup.enable()
    print(f"Wrote {startup.path()}.")
    print('To train in FP4, add "fp4_recipe": "fp4" to a config. `paddle-fp4 disable` undoes this.')


def disable(args: argparse.Namespace) -> None:
    """Remove the start-up hook that `enable` wrote."""
    if startup.state() == "disabled":
        print("The hook is not enabled in this environment.")
        return
    startup.disable()
    print(f"Removed {startup.path()}.")
