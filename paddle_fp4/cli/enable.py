"""Let PaddleNLP and PaddleFormers in this environment take the FP4 keys, from their usual launch line.

It writes one .pth file into site-packages. A run with no FP4 key or FLAGS_FP4_* variable is not changed.
"""

from __future__ import annotations

import argparse

from paddle_fp4.integrations import startup


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def execute(args: argparse.Namespace) -> None:
    startup.enable()
    print(f"Wrote {startup.path()}.")
    print('To train in FP4, add "fp4_recipe": "fp4" to a config. `paddle-fp4 disable` undoes this.')
