"""Runs a script on several CPU ranks of this machine, under `paddle.distributed.launch`."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from paddle_fp4.cli.ranks import launch_command

ROOT = Path(__file__).resolve().parents[1]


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
    return {**os.environ, **ours, **(env or {})}


def launch(
    script: str | Path,
    *args: object,
    nproc: int = 2,
    env: Mapping[str, str] | None = None,
    timeout: float = 300,
    check: bool = True,
) -> Launched:
    """Run `script args...` on `nproc` ranks and return their logs.

    A time-out, and with `check` a failed rank, raises AssertionError with the end of every log.
    """
    with tempfile.TemporaryDirectory(prefix="launch-") as folder:
        command = [*launch_command(nproc, folder), str(script), *map(str, args)]
        output = Path(folder, "launcher.log")
        with output.open("wb") as sink:
            process = subprocess.Popen(
                command,
                cwd=folder,
                env=rank_environment(env),
                stdin=subprocess.DEVNULL,
                stdout=sink,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        try:
            timed_out = False
            process.wait(timeout)
        except subprocess.TimeoutExpired:
            timed_out = True
        finally:
            _stop(process)
        rank_logs = [_read(Path(folder, f"workerlog.{rank}")) for rank in range(nproc)]
        result = Launched(process.returncode, _read(output), rank_logs)
    assert not timed_out, f"{script} ran for more than {timeout} s\n{result.describe()}"
    assert not check or result.returncode == 0, (
        f"{script} exited with {result.returncode}\n{result.describe()}"
    )
    return result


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
