"""Remove the start-up hook that `enable` wrote."""

from __future__ import annotations

import argparse

from paddle_fp4.integrations import startup


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def execute(args: argparse.Namespace) -> None:
    if startup.state() == "disabled":
        print("The hook is not enabled in this environment.")
        return
    startup.disable()
    print(f"Removed {startup.path()}.")
