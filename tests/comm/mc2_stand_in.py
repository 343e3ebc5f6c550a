"""A strict stand-in for `paddle_custom_device.npu`, over gloo.

It takes what Ascend's three fused ops are documented to take, refuses all else, and really communicates.
"""

import collections
import contextlib
import sys
import types
from unittest import mock

import numpy as np
import paddle

calls = collections.Counter()
_groups = {}


def _require(condition, rule):
    if not condition:
        raise AssertionError(f"MC2 would refuse this call: {rule}")


def get_comm_name(process_group, rank):
    _require(rank == paddle.distributed.get_rank(), "get_comm_name takes the caller's global rank")
    name = f"hcom-{id(process_group)}"
    _groups[name] = process_group
    return name


def _check(name, x1, x2, bias, hcom, comm_turn):
    for x in (x1, x2):
        _require(isinstance(x, paddle.Tensor) and x.ndim == 2, "the inputs are matrices")
        _require(x.is_contiguous() and x.size > 0, "the inputs are contiguous and not empty")
    _require(
        x1.dtype == x2.dtype and x1.dtype in (paddle.float16, paddle.bfloat16),
        "both float16 or both bfloat16",
    )
    _require(x1.shape[1] == x2.shape[0], "the inner sizes are equal")
    _require(bias is None or (list(bias.shape) == [x2.shape[1]] and bias.dtype == x1.dtype), "bias is [n]")
    _require(hcom in _groups, "hcom comes from get_comm_name")
    _require(comm_turn == 0, "comm_turn is 0")
    calls[name] += 1
    return _groups[hcom]


def _check_sharded(group, x1, bias, world_size):
    _require(bias is None, "the gather and scatter forms take no bias")
    _require(
        world_size == group.size() and world_size in (2, 4, 8), "world_size is the group's, and 2, 4 or 8"
    )
    _require(256 <= x1.shape[1] < 65535, "256 <= k < 65535")


def _values(x):
    return x.astype("float32").numpy()


def _of_all_ranks(group, values):
    gathered = paddle.empty([group.size(), *values.shape], "float32")
    group.all_gather_into_tensor(gathered, paddle.to_tensor(values), True)
    return gathered.numpy()


def _like(x1, values):
    return paddle.to_tensor(np.ascontiguousarray(values)).astype(x1.dtype)


def fused_mm_allreduce(x1, x2, bias, hcom, reduce_op, comm_turn):
    group = _check("fused_mm_allreduce", x1, x2, bias, hcom, comm_turn)
    _require(reduce_op == "sum", "reduce_op is 'sum'")
    total = _of_all_ranks(group, _values(x1) @ _values(x2)).sum(0)
    return _like(x1, total if bias is None else total + _values(bias))


def fused_allgather_mm(x1, x2, bias, hcom, world_size, gather_index, gather_output, comm_turn):
    group = _check("fused_allgather_mm", x1, x2, bias, hcom, comm_turn)
    _check_sharded(group, x1, bias, world_size)
    _require(gather_index == 0, "gather_index is 0")
    _require(isinstance(gather_output, bool), "gather_output is a bool")
    whole = np.concatenate(_of_all_ranks(group, _values(x1)))
    # On a card, an output that was not asked for is one uninitialised element.
    return _like(x1, whole @ _values(x2)), _like(
        x1, whole if gather_output else np.full([1], np.nan, "float32")
    )


def fused_mm_reduce_scatter(x1, x2, bias, hcom, world_size, reduce_op, comm_turn):
    group = _check("fused_mm_reduce_scatter", x1, x2, bias, hcom, comm_turn)
    _check_sharded(group, x1, bias, world_size)
    _require(reduce_op == "sum", "reduce_op is 'sum'")
    _require(x1.shape[0] % world_size == 0, "m divides by world_size")
    total = _of_all_ranks(group, _values(x1) @ _values(x2)).sum(0)
    return _like(x1, np.split(total, world_size)[group.rank()])


@contextlib.contextmanager
def installed():
    """Make this process look like one with an Ascend card."""
    package = types.ModuleType("paddle_custom_device")
    ops = (fused_mm_allreduce, fused_allgather_mm, fused_mm_reduce_scatter)
    package.npu = types.SimpleNamespace(**{op.__name__: op for op in ops})
    sys.modules[package.__name__] = package
    try:
        with (
            mock.patch("paddle_fp4.comm.mc2.on_npu", return_value=True),
            mock.patch.object(paddle.base.core.ProcessGroupGloo, "get_comm_name", get_comm_name, create=True),
        ):
            yield
    finally:
        del sys.modules[package.__name__]
