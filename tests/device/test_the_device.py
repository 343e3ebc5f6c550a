"""The simulated device must notice the faults that the other tests count on it to notice."""

import numpy as np
import paddle

from harness import device


def gather_and_read_twice():
    group = paddle.distributed.init_parallel_env()
    whole = paddle.zeros([2])
    task = group.process_group.all_gather_into_tensor(whole, paddle.ones([1]) + group.rank, False)
    early = whole + 0
    task.wait()
    return early.tolist(), whole.tolist()


def test_a_result_that_is_not_waited_for_is_not_there():
    assert device.call(gather_and_read_twice, nproc=2) == [([0, 0], [1, 2])] * 2


def allocate():
    unwritten = paddle.empty([2**18], "bfloat16").astype("float32")
    peak = paddle.device.max_memory_allocated(paddle.get_device())
    return np.isnan(unwritten.numpy()).all(), peak, unwritten.place.custom_device_id()


def test_new_memory_holds_nan_and_counts_towards_its_devices_peak():
    assert device.call(allocate, nproc=2) == [(True, 6 * 2**18, rank) for rank in range(2)]
