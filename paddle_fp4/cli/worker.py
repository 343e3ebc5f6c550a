"""The entry point of a worker process. It runs the task that `ranks.run_task` asks for."""

from __future__ import annotations

import importlib
import json
import logging
import os
import threading
import time
import traceback
from pathlib import Path

from paddle_fp4.cli.tasks import Worker
from paddle_fp4.config.errors import ConfigError
from paddle_fp4.config.options import share_with_paddlenlp
from paddle_fp4.core.writing import write_json


def _exit_when_orphaned(owner: int) -> None:
    """Exit once the command's process is gone: after `kill -9` it can't end its ranks itself."""
    parent = os.getppid()
    try:
        while os.getppid() == parent:
            os.kill(owner, 0)
            time.sleep(0.5)
    finally:
        os._exit(1)


def main(folder: str) -> None:
    """Run the task described in `folder`, and leave its result or its error there."""
    worker = Worker(int(os.environ.get("PADDLE_TRAINER_ID", "0")), Path(folder))
    request = json.loads((worker.scratch / "task.json").read_text())
    threading.Thread(target=_exit_when_orphaned, args=(request["owner"],), daemon=True).start()
    for logger in ("paddle_fp4", "paddle_fp4.comm"):
        logging.getLogger(logger).addFilter(worker.forward_warning)
    logging.getLogger("PaddleNLP").addFilter(worker.forward_own_warning)
    try:
        worker.progress("loading Paddle")
        share_with_paddlenlp({})
        task = importlib.import_module(f"paddle_fp4.cli.tasks.{request['task']}")
        result = task.run(request["payload"], worker)
    except Exception as error:
        failed_at = time.monotonic()
        traceback.print_exc()
        is_input_error = isinstance(error, ConfigError)
        message = str(error) if is_input_error else f"rank {worker.rank}: {type(error).__name__}: {error}"
        report = {"is_input_error": is_input_error, "message": message[:800], "time": failed_at}
        write_json(worker.scratch / f"error.{worker.rank}.json", report)
        raise SystemExit(1) from None
    if worker.rank == 0:
        write_json(worker.scratch / "result.json", result)
