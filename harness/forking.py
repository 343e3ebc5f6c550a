"""Starts ranks by forking a parent that has imported Paddle already, which saves each of them 2 to 8 s.

A rank ends as any Python process does, with its exit handlers and Paddle's destructors. Unlike launched
ranks, forked ones share a hash seed.
"""

from __future__ import annotations

import atexit
import contextlib
import gc
import importlib
import os
import random
import re
import runpy
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

# Libraries read these as they are imported, so each setting of them has a parent of its own.
_READ_AT_IMPORT = ("PYTHON", "LD_", "OMP_", "HOME", "HF_", "PPNLP_", "CUDA_", "CUSTOM_DEVICE_ROOT", "FLAGS_")
_READ_LATER = ("FLAGS_FP4_", "FLAGS_selected_")
_READY = "The parent is ready."


@dataclass(frozen=True)
class Rank:
    command: list[str]  # what would follow `python`
    env: dict[str, str]
    cwd: str
    log: str
    executable: str = sys.executable  # what the rank finds in sys.executable


def find_parent(preload: Sequence[str], env: Mapping[str, str]) -> Path:
    """Return the socket of a parent that has imported `preload` under `env`. The first call starts it."""
    read_at_import = frozenset(
        (name, value)
        for name, value in env.items()
        if name.startswith(_READ_AT_IMPORT) and not name.startswith(_READ_LATER)
    )
    return _start_parent(tuple(preload), read_at_import)


def fork_ranks(parent: str | Path, ranks: Sequence[Rank], timeout: float | None) -> int | None:
    """Return the status of the first rank to fail, 0 if none does, or None if the time runs out."""
    with socket.socket(socket.AF_UNIX) as client:
        client.connect(str(parent))
        with Connection(client.detach()) as supervisor:
            supervisor.send([vars(rank) for rank in ranks])
            return supervisor.recv() if supervisor.poll(timeout) else None


def run_as_main(command: Sequence[str]) -> None:
    """Do in this process what `python SCRIPT ...` or `python -m MODULE ...` does."""
    if command[0] == "-m":
        sys.argv, sys.path[0] = list(command[1:]), os.getcwd()
        runpy.run_module(command[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv, sys.path[0] = list(command), os.path.dirname(os.path.realpath(command[0]))
        runpy.run_path(command[0], run_name="__main__")


@cache
def _start_parent(preload: tuple[str, ...], variables: frozenset[tuple[str, str]]) -> Path:
    """Start a parent, which lives until this process closes its input."""
    env = {name: value for name, value in os.environ.items() if not name.startswith(_READ_AT_IMPORT)}
    # PaddleNLP imports pyarrow, whose allocator would start a thread.
    env |= dict(variables, JE_ARROW_MALLOC_CONF="background_thread:false", OPENBLAS_NUM_THREADS="1")
    # A folder that only this user can enter, and not under TMPDIR: a socket's path has at most 107 bytes.
    address = Path(tempfile.mkdtemp(prefix="paddle-fp4-parent-", dir="/tmp"), "socket")
    atexit.register(shutil.rmtree, address.parent)
    process = subprocess.Popen(
        [sys.executable, "-m", __name__, str(address), *preload],
        env=env,
        cwd="/",
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )
    assert process.stdin and process.stdout
    atexit.register(process.wait)
    atexit.register(process.stdin.close)
    with process.stdout:
        output = process.stdout.read().decode(errors="replace")
    if _READY not in output:
        raise RuntimeError(f"The ranks' parent failed as it imported {', '.join(preload)}:\n{output}")
    return address


def _serve(address: str, preload: Sequence[str]) -> Rank:
    """Fork a supervisor for each request. This returns only in a rank."""
    gc.disable()  # Collections find little during imports, and slow them down.
    for module in preload:
        importlib.import_module(module)
    if (threads := len(os.listdir("/proc/self/task"))) > 1:
        raise RuntimeError(f"A process with {threads} threads can't be forked safely.")
    gc.freeze()  # or a rank's first collection would copy every page
    gc.enable()
    requests = socket.create_server(address, family=socket.AF_UNIX)
    print(_READY, flush=True)
    _redirect_output(os.devnull)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while sys.stdin not in select.select([requests, sys.stdin], [], [])[0]:
        with Connection(requests.accept()[0].detach()) as client:
            if os.fork() == 0:
                requests.close()
                return _start_ranks(client)
    os._exit(0)


def _start_ranks(client: Connection) -> Rank:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    running = set()
    for fields in client.recv():
        if (pid := os.fork()) == 0:
            os.setsid()
            return Rank(**fields)
        running.add(pid)
    _supervise(running, client)


def _supervise(running: set[int], client: Connection) -> NoReturn:
    """End the other ranks soon after one fails, as Paddle's launcher does, and all if the client leaves."""
    status, signals = 0, []
    while running and not client.poll(0.01):
        pid, ending = os.waitpid(-1, os.WNOHANG)
        running.discard(pid)
        if ending and not status:
            status = os.waitstatus_to_exitcode(ending)
            signals = [(time.monotonic() + 1, signal.SIGTERM), (time.monotonic() + 15, signal.SIGKILL)]
        if signals and time.monotonic() > signals[0][0]:
            _signal_all(running, signals.pop(0)[1])
    _signal_all(running, signal.SIGKILL)
    for pid in running:
        os.waitpid(pid, 0)
    with contextlib.suppress(BrokenPipeError):
        client.send(status)
    os._exit(0)


def _signal_all(ranks: set[int], number: int) -> None:
    for pid in ranks:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(pid, number)


def _redirect_output(path: str) -> None:
    with open(path, "ab") as sink:
        os.dup2(sink.fileno(), 1)
        os.dup2(sink.fileno(), 2)


def _set_up_rank(rank: Rank, set_by_imports: Mapping[str, str]) -> None:
    import numpy as np
    import paddle

    _redirect_output(rank.log)
    with open(os.devnull) as no_input:
        os.dup2(no_input.fileno(), 0)
    sys.executable = rank.executable
    os.chdir(rank.cwd)
    os.environ.clear()
    os.environ.update(rank.env, **set_by_imports)
    tempfile.tempdir = None
    # PaddleNLP asks for its rank as it is imported, and Paddle keeps the answer.
    assert hasattr(paddle.distributed.parallel, "_global_parallel_env")
    paddle.distributed.parallel._global_parallel_env = None
    # Ranks that drew the same weights would hide a missing broadcast.
    np.random.seed()
    paddle.seed(random.getrandbits(31))
    if rank.env.get("PADDLE_TRAINER_ID", "0") != "0":
        _connect_when_listening(paddle.base.core, int(rank.env["PADDLE_MASTER"].rpartition(":")[2]))


def _connect_when_listening(core: Any, port: int) -> None:
    """Paddle sleeps for 3 s if it tries rank 0's store before that listens."""
    connect = core.create_or_get_global_tcp_store

    def wait_and_connect() -> Any:
        tables = list(Path("/proc/net").glob("tcp*"))
        while not any(re.search(rf":{port:04X} 0+:0000 0A", table.read_text()) for table in tables):
            time.sleep(0.02)
        core.create_or_get_global_tcp_store = connect
        return connect()

    core.create_or_get_global_tcp_store = wait_and_connect


if __name__ == "__main__":
    given = set(os.environ.items())
    this_rank = _serve(sys.argv[1], sys.argv[2:])
    _set_up_rank(this_rank, dict(os.environ.items() - given))
    run_as_main(this_rank.command)
