"""Forked ranks must be what Paddle's launcher would have started, and must hide no failure."""

import atexit
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import paddle
import psutil
import pytest

from harness.launcher import call, launch
from paddle_fp4.paddle_api.cpu_fleet import let_ranks_leave_in_any_order


def surroundings():
    let_ranks_leave_in_any_order()
    paddle.distributed.init_parallel_env()
    total = paddle.to_tensor([1.0 + paddle.distributed.get_rank()])
    paddle.distributed.all_reduce(total)
    names = ("TRAINER_ID", "TRAINERS_NUM", "RANK_IN_NODE", "LOCAL_RANK", "LOCAL_SIZE", "DISTRI_BACKEND")
    seen = [os.environ[f"PADDLE_{name}"] for name in names]
    seen += [total.item(), paddle.get_flags("FLAGS_use_stride_kernel"), "paddlenlp" in sys.modules]
    return seen, paddle.rand([1], "float64").item(), np.random.random()


def test_forked_ranks_see_what_launched_ones_see_and_draw_their_own_numbers():
    env = {"FLAGS_use_stride_kernel": "0"}
    first, second = call(surroundings, env=env)
    assert [first[0], second[0]] == [rank[0] for rank in call(surroundings, env=env, fork=False)]
    assert first[1] != second[1] and first[2] != second[2]


def master():
    surroundings()
    time.sleep(0.3)
    return os.environ["PADDLE_MASTER"]


def test_launches_side_by_side_take_different_ports():
    call(master)
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: call(master), range(2))
    assert first[0] != second[0]


def fail_while_exiting():
    atexit.register(os._exit, 3)


def test_a_failure_on_the_way_out_is_seen():
    with pytest.raises(AssertionError, match="exited with 3"):
        call(fail_while_exiting, nproc=1)


@pytest.mark.parametrize(
    ("ending", "timeout", "words"),
    [("1 / 0", 60, "(?s)exited with 1.*ZeroDivisionError"), ("time.sleep(99)", 3, "more than 3 s")],
)
def test_no_rank_outlives_a_failure_or_a_time_out(tmp_path, ending, timeout, words):
    script = tmp_path / "script.py"
    script.write_text(
        f"import os, time\nopen('{tmp_path}/%d.pid' % os.getpid(), 'w')\n"
        f"time.sleep(99) if os.environ['PADDLE_TRAINER_ID'] == '0' else {ending}"
    )
    with pytest.raises(AssertionError, match=words):
        launch(script, timeout=timeout)
    pids = [int(path.stem) for path in tmp_path.glob("*.pid")]
    deadline = time.monotonic() + 10
    while any(map(psutil.pid_exists, pids)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert len(pids) == 2 and not any(map(psutil.pid_exists, pids))
