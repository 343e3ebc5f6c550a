"""A stand-in for `python` whose programs start with Paddle imported already. See `harness.forking`.

A program that starts its workers with `sys.executable`, as `paddle-fp4` and Paddle's launcher do, needs
no change to use it. Output and errors go to the stand-in's output, and the program has no input.
"""

from __future__ import annotations

import os
import shlex
import sys
from collections.abc import Mapping, Sequence

from harness.forking import Rank, find_parent, fork_ranks


def executable(preload: Sequence[str], env: Mapping[str, str]) -> str:
    """Return the path of a stand-in whose programs have imported `preload` under the variables `env`."""
    address = find_parent(preload, env)
    path = address.with_name("python")
    if not path.exists():
        command = shlex.join([sys.executable, "-m", __name__, str(address), str(path)])
        path.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        path.chmod(0o755)
    return str(path)


def main(address: str, own_path: str, *command: str) -> int:
    if command[0] == "-c":  # Only scripts and modules are forked.
        os.execv(sys.executable, [sys.executable, *command])
    if command[0] == "-u":  # Forked programs are unbuffered anyway.
        command = command[1:]
    rank = Rank(list(command), dict(os.environ), os.getcwd(), f"/proc/{os.getpid()}/fd/1", own_path)
    status = fork_ranks(address, [rank], timeout=None)
    assert status is not None
    # As a shell reports a signal.
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
