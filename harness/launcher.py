"""Runs a script or a function on several ranks of this machine."""

from __future__ import annotations

import contextlib
import inspect
import os
import pickle
import re
import signal
import socket
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from harness.forking import Rank, find_parent, fork_ranks
from paddle_fp4.cli.ranks import launch_command

ROOT = Path(__file__).resolve().parents[1]
PADDLE = ("paddle",)
PADDLENLP = ("paddle", "paddlenlp.peft", "paddlenlp.trainer", "paddlenlp.transformers")
# Below the ports that `paddle-fp4 train` picks from, and those that the kernel hands out.
_PORT_BLOCKS = range(11000, 15000, 8)

T = TypeVar("T")


@dataclass(frozen=True)
class Launched:
    returncode: int
    launcher_log: str
    rank_logs: list[str]

    def describe(self, lines: int = 60) -> str:
        logs = {"launcher": self.launcher_log} | {f"rank {r}": log for r, log in enumerate(self.rank_logs)}
        return "\n".join(
            f"----- {name} -----\n" + "\n".join(log.splitlines()[-lines:]) for name, log in logs.items()
        )


def rank_environment(env: Mapping[str, str] | None = None) -> dict[str, str]:
    """This process's environment, set for one-thread gloo ranks that import this checkout."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    ours = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "PYTHONPATH": path, "PYTHONUNBUFFERED": "1"}
    ours["PYTHONDONTWRITEBYTECODE"] = ""  # or each rank would compile the package again
    return {**os.environ, **ours, **(env or {})}


def launch(
    script: str | Path,
    *args: object,
    nproc: int = 2,
    env: Mapping[str, str] | None = None,
    timeout: float = 300,
    check: bool = True,
    fork: bool = True,
    preload: Sequence[str] | None = None,
) -> Launched:
    """Run `script args...` on `nproc` ranks, in a temporary folder, and return their logs.

    The ranks are forked from a parent that has imported the modules in `preload`: by default Paddle, and
    PaddleNLP if the script imports it at its top. `-m MODULE` may stand for the script, with `preload`.
    With `fork=False`, or a program in place of a .py script, `paddle.distributed.launch` starts them.

    A time-out, and with `check` a failed rank, raises AssertionError with the end of every log.
    """
    command, variables = [str(script), *map(str, args)], rank_environment(env)
    with tempfile.TemporaryDirectory(prefix="launch-") as folder, _reserved_ports(nproc) as port:
        logs = [Path(folder, f"workerlog.{rank}") for rank in range(nproc)]
        if fork and (command[0] == "-m" or command[0].endswith(".py")):
            ranks = [
                Rank(command, variables | _rank_variables(rank, nproc, port, variables), folder, str(log))
                for rank, log in enumerate(logs)
            ]
            parent = find_parent(preload or libraries_of(script), ranks[0].env)
            status = fork_ranks(parent, ranks, timeout)
        else:
            status = _run_launcher(command, nproc, port, variables, folder, timeout)
        launcher_log, *rank_logs = map(_read, [Path(folder, "launcher.log"), *logs])
    result = Launched(-signal.SIGKILL if status is None else status, launcher_log, rank_logs)
    assert status is not None, f"{script} ran for more than {timeout} s\n{result.describe()}"
    assert not check or status == 0, f"{script} exited with {status}\n{result.describe()}"
    return result


def call(
    function: Callable[..., T], *args: object, launch: Callable[..., Launched] = launch, **options: Any
) -> list[T]:
    """Return each rank's `function(*args)`. It must stand at the top level of a file that can be imported.

    Arguments and results are pickled. `options` are those of `launch`.
    """
    source = inspect.getfile(function)
    options.setdefault("preload", libraries_of(source))
    with tempfile.TemporaryDirectory(prefix="call-") as folder:
        Path(folder, "call").write_bytes(pickle.dumps((source, function.__name__, args)))
        ranks = len(launch(Path(__file__).with_name("called.py"), folder, **options).rank_logs)
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(ranks)]


def libraries_of(script: str | Path) -> tuple[str, ...]:
    """Importing PaddleNLP patches Paddle, so a script gets it only if it would import it anyway."""
    imports_it = re.search(r"^(from|import) paddlenlp\b", Path(script).read_text(), re.MULTILINE)
    return PADDLENLP if imports_it else PADDLE


@contextlib.contextmanager
def _reserved_ports(count: int) -> Iterator[int]:
    """The first of `count` free ports, which no other launch takes until this one has ended."""
    for first in _PORT_BLOCKS:
        with socket.socket(socket.AF_UNIX) as lock:
            try:
                lock.bind(f"\0paddle-fp4-ports-{first}")  # an abstract name, which no crash leaves behind
                for port in range(first, first + count):
                    socket.create_server(("127.0.0.1", port)).close()
            except OSError:
                continue
            yield first
            return
    raise RuntimeError(f"No {count} ports in a row are free in {_PORT_BLOCKS}.")


def _rank_variables(rank: int, nproc: int, port: int, env: Mapping[str, str]) -> dict[str, str]:
    """What `paddle.distributed.launch` gives a rank. One process alone needs none of it."""
    if nproc == 1:
        return {}
    endpoints = [f"127.0.0.1:{port + other}" for other in range(nproc)]
    variables = {
        "PADDLE_MASTER": endpoints[0],
        "PADDLE_CURRENT_ENDPOINT": endpoints[rank],
        "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints),
        "PADDLE_NNODES": "1",
        "PADDLE_DISTRI_BACKEND": "gloo",
    }
    for name in ("TRAINER_ID", "GLOBAL_RANK", "LOCAL_RANK", "RANK_IN_NODE"):
        variables[f"PADDLE_{name}"] = str(rank)
    for name in ("TRAINERS_NUM", "GLOBAL_SIZE", "LOCAL_SIZE"):
        variables[f"PADDLE_{name}"] = str(nproc)
    if device := env.get("PADDLE_XCCL_BACKEND"):
        variables |= {"PADDLE_DISTRI_BACKEND": "xccl", f"FLAGS_selected_{device}s": str(rank)}
    return variables


def _run_launcher(
    command: list[str], nproc: int, port: int, env: Mapping[str, str], folder: str, timeout: float
) -> int | None:
    with Path(folder, "launcher.log").open("wb") as sink:
        process = subprocess.Popen(
            [*launch_command(nproc, folder), f"--start_port={port}", *command],
            cwd=folder,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=sink,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        return process.wait(timeout)
    except subprocess.TimeoutExpired:
        return None
    finally:
        _stop(process)


def _stop(launcher: subprocess.Popen) -> None:
    """End a launcher that is still running, and its ranks, each of which leads its own process group."""
    if launcher.poll() is not None:
        return
    lists = Path(f"/proc/{launcher.pid}/task").glob("*/children")
    ranks = [int(pid) for children in lists for pid in _read(children).split()]
    # On SIGTERM the launcher stops the ranks itself; the kills are for any that are stuck.
    launcher.terminate()
    try:
        launcher.wait(15)
    except subprocess.TimeoutExpired:
        for pid in [*ranks, launcher.pid]:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)
        launcher.wait()


def _read(path: Path) -> str:
    return path.read_text(errors="replace") if path.exists() else ""
