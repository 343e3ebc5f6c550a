"""Rank 1 disconnects just after rank 0 has destroyed Paddle's static objects."""

import ctypes
import os
import time
from pathlib import Path

RUNNING = Path("rank 0 is running")


def pause_at_the_very_end():
    """Exit handlers run in reverse, so those set before Paddle loads run after its destructors."""
    RUNNING.touch()
    libc = ctypes.CDLL(None)
    libc.strdup.restype = ctypes.c_void_p
    libc.__cxa_atexit(libc.sleep, ctypes.c_void_p(2), None)
    libc.__cxa_atexit(libc.unlink, ctypes.c_void_p(libc.strdup(bytes(RUNNING))), None)


def main(rank):
    if rank == 0:
        pause_at_the_very_end()
    import paddle
    import paddlenlp.trainer  # noqa: F401 - keeps the stores alive past the interpreter's end

    import paddle_fp4

    paddle_fp4.enable_cpu_fleet()
    paddle.distributed.init_parallel_env()
    paddle.distributed.all_reduce(paddle.ones([1]), group=paddle.distributed.new_group([0, 1]))
    if rank == 1:
        while RUNNING.exists():
            time.sleep(0.01)
        os._exit(0)


main(int(os.environ["PADDLE_TRAINER_ID"]))
