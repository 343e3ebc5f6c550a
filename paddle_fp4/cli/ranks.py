"""Runs a task from `cli.tasks` in worker processes, shows its progress and returns its result."""

from __future__ import annotations

import contextlib
import importlib.util
import json
import logging
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tqdm import tqdm

from paddle_fp4.cli.display import Progress, note
from paddle_fp4.cli.tasks import EVENTS
from paddle_fp4.config.errors import ConfigError


class WorkerError(RuntimeError):
    """A worker failed for a reason other than the user's input."""


def require(module: str, extra: str) -> None:
    """Raise unless the module is installed. `extra` is this package's extra that brings it."""
    if importlib.util.find_spec(module) is None:
        raise ConfigError(f'{module} is not installed. In the checkout, run: pip install ".[{extra}]"')


def free_ports(count: int) -> int:
    """The first of `count` consecutive free ports, below the range of ephemeral ports."""
    while True:
        # The global generator may be seeded, and two runs at once must not pick the same ports.
        first = random.SystemRandom().randrange(15000, 32000)
        with contextlib.suppress(OSError), contextlib.ExitStack() as held:
            for port in range(first, first + count):
                held.enter_context(socket.socket()).bind(("127.0.0.1", port))
            return first


def launch_command(nproc: int, log_dir: str | Path) -> list[str]:
    """`paddle.distributed.launch` for ranks that talk over this machine's loopback."""
    options = {"nproc_per_node": nproc, "host": "127.0.0.1", "ips": "127.0.0.1", "log_dir": log_dir}
    options["start_port"] = free_ports(nproc)
    return [sys.executable, "-m", "paddle.distributed.launch", *(f"--{k}={v}" for k, v in options.items())]


def run_task(task: str, payload: Any, nproc: int = 1, log_dir: Path | None = None, cpu: bool = False) -> Any:
    """Call `cli.tasks.<task>.run(payload, worker)` on `nproc` ranks, and return rank 0's result.

    The ranks' output is kept in `log_dir`, or on failure in a temporary folder.
    """
    require("paddle", "cpu")
    cpu = cpu or (nproc > 1 and _lacks_accelerator(nproc))
    # The launcher dumps the environment, with any secrets, beside its logs. So it gets a temporary folder.
    with tempfile.TemporaryDirectory(prefix="paddle-fp4-") as folder:
        scratch = Path(folder)
        request = {"task": task, "payload": payload, "owner": os.getpid()}
        (scratch / "task.json").write_text(json.dumps(request))
        # Workers get this process's sys.path, so that they import this package and not a checkout nearby.
        (scratch / "rank.py").write_text(
            f"import sys\nsys.path[:] = {sys.path!a}\n"
            f"from paddle_fp4.cli.worker import main\nmain({folder!a})\n"
        )
        try:
            status = _supervise(scratch, nproc, cpu)
        finally:
            try:
                if log_dir is not None:
                    _keep_logs(scratch, log_dir)
            except OSError as error:
                note(f"cannot write the logs to {log_dir}: {error.strerror}")
                log_dir = None
        if status != 0 or not (scratch / "result.json").exists():
            raise _failure(scratch, status, log_dir)
        return json.loads((scratch / "result.json").read_text())


def _lacks_accelerator(nproc: int) -> bool:
    """Whether the launcher would find GPUs that Paddle can't use. Raises if there are too few for `nproc`."""
    if shutil.which("nvidia-smi") is None and "CUDA_VISIBLE_DEVICES" not in os.environ:
        return False
    import paddle

    count = paddle.device.cuda.device_count() if paddle.is_compiled_with_cuda() else 0
    if 0 < count < nproc:
        raise ConfigError(f"--nproc {nproc} needs a GPU for each rank, and Paddle sees {count}. Lower it.")
    return paddle.get_device() == "cpu"


def _environment(nproc: int, cpu: bool) -> dict[str, str]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    defaults = {"OMP_NUM_THREADS": str(max(1, cores // nproc)), "GLOO_SOCKET_IFNAME": "lo"}
    # Paddle and our kernels each have an OpenMP pool, whose idle threads would spin on the other's cores.
    defaults["OMP_WAIT_POLICY"] = "passive"
    environment = defaults | dict(os.environ) | {"PYTHONUNBUFFERED": "1"}
    if cpu:
        # CUDA takes -1 for no device, and the launcher wants an entry for each rank.
        environment |= {"CUDA_VISIBLE_DEVICES": ",".join(["-1"] * nproc), "PADDLE_DISTRI_BACKEND": "gloo"}
    return environment


def _supervise(scratch: Path, nproc: int, cpu: bool) -> int:
    """Start the ranks, show their progress and warnings until they end, and return the exit status."""
    command = launch_command(nproc, scratch) if nproc > 1 else [sys.executable]
    output_name = "launcher.log" if nproc > 1 else "workerlog.0"
    with (
        _signals_interrupt(),
        (scratch / output_name).open("wb") as output,
        (scratch / EVENTS).open("w+") as events,
        Progress() as progress,
    ):
        # In a session of its own, so that Ctrl-C comes here and the ranks are ended in order.
        process = subprocess.Popen(
            [*command, str(scratch / "rank.py")],
            env=_environment(nproc, cpu),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            unread = ""
            while True:
                status = process.poll()
                *lines, unread = (unread + events.read()).split("\n")
                for event in map(json.loads, lines):
                    if "warning" in event:
                        with tqdm.external_write_mode():  # which takes the bar away meanwhile
                            logging.getLogger("paddle_fp4").warning(event["warning"])
                    else:
                        progress.update(**event)
                if status is not None:
                    return status
                time.sleep(0.1)
        finally:
            _stop(process)


@contextlib.contextmanager
def _signals_interrupt() -> Iterator[None]:
    """Treat `kill` and a closed terminal as Ctrl-C, except where `nohup` has set them to be ignored."""
    numbers = [n for n in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) == signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


def _stop(process: subprocess.Popen) -> None:
    """End the launcher, which ends its ranks. Any that survive it exit by themselves: see `worker`."""
    process.terminate()
    try:
        process.wait(10)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def _keep_logs(scratch: Path, log_dir: Path) -> None:
    log_dir.mkdir(parents=True, exist_ok=True)
    for log in scratch.glob("workerlog.*"):
        with log.open("rb") as source, (log_dir / f"rank{log.suffix[1:]}.log").open("ab") as target:
            shutil.copyfileobj(source, target)


def _failure(scratch: Path, status: int, log_dir: Path | None) -> Exception:
    """The error to report for a task that failed."""
    # The first rank to fail has the cause. The others fail because it has gone.
    reports = (json.loads(path.read_text()) for path in scratch.glob("error.*.json"))
    errors = sorted(reports, key=lambda error: error["time"])
    for error in errors:
        if error["is_input_error"]:
            return ConfigError(error["message"])
    if not (scratch / "workerlog.0").exists():
        last_line = (scratch / "launcher.log").read_text(errors="replace").strip().rpartition("\n")[2]
        return WorkerError(f"paddle.distributed.launch could not start the ranks: {last_line}")
    if log_dir is None:
        log_dir = Path(tempfile.mkdtemp(prefix="paddle-fp4-logs-"))
        _keep_logs(scratch, log_dir)
    cause = errors[0]["message"] if errors else f"a rank ended with status {status}"
    return WorkerError(f"{cause} (logs: {log_dir})")
