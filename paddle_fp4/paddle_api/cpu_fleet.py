"""Lets whole fleet models run on the CPU, by supplying what Paddle's gloo backend and CPU kernels lack.

Every patch applies to gloo groups or CPU tensors only, so NCCL and HCCL runs are not affected.
"""

from __future__ import annotations

import functools
import os
import socket
import sys
from collections.abc import Callable
from typing import Any

import paddle
from paddle.autograd import PyLayer
from paddle.base import core
from paddle.distributed import collective
from paddle.distributed.fleet.layers.mpu import mp_ops
from paddle.distributed.fleet.utils import hybrid_parallel_util

from paddle_fp4.paddle_api import expect_attributes, wrap

# gloo has one stream, so NAME_on_calc_stream is NAME, called synchronously.
_CALC_STREAM_METHODS = (
    "all_gather",
    "all_gather_into_tensor",
    "all_reduce",
    "broadcast",
    "reduce",
    "reduce_scatter",
    "reduce_scatter_tensor",
)


@functools.cache
def enable_cpu_fleet() -> None:
    """Patch Paddle so that fleet's tensor- and sequence-parallel models train on gloo.

    Call it on every rank, before `fleet.init`. Further calls do nothing, and GPU and NPU runs are not
    affected. This package's own layers don't need it: it is for the rest of a model.

    Example:
        >>> fp4.enable_cpu_fleet()  # doctest: +SKIP
        >>> paddle.distributed.fleet.init(is_collective=True)  # doctest: +SKIP
    """
    expect_attributes(collective, "_get_default_group")
    expect_attributes(mp_ops, "c_split_eager")
    expect_attributes(hybrid_parallel_util, "broadcast_input_data", "_broadcast_nested_data")
    _give_each_group_a_store()
    let_ranks_leave_in_any_order()
    _complete_gloo_collectives()
    _order_pipeline_transfers()
    _supply_cpu_kernels()
    _broadcast_inputs_on_cpu()


def _complete_gloo_collectives() -> None:
    gloo = core.ProcessGroupGloo
    stock_all_reduce = gloo.all_reduce

    @paddle.no_grad()
    def all_reduce(group: Any, tensor: paddle.Tensor, op: Any, sync_op: bool) -> Any:
        average = op == core.ReduceOp.AVG
        # gloo sums fp16 to inf, and needs contiguous memory.
        half = tensor.dtype == paddle.float16
        if not (average or half) and tensor.is_contiguous():
            return stock_all_reduce(group, tensor, op, sync_op)
        total = tensor.astype("float32").contiguous() if half else tensor.contiguous()
        task = stock_all_reduce(group, total, core.ReduceOp.SUM if average else op, True)
        if average:
            total = (total.astype("float64") / group.size()).astype(tensor.dtype)
        _write(tensor, total)
        return task

    def allreduce(group: Any, tensor: paddle.Tensor, op: Any = core.ReduceOp.SUM) -> Any:
        return all_reduce(group, tensor, op, True)

    @paddle.no_grad()
    def reduce_scatter_tensor(
        group: Any, out: paddle.Tensor, x: paddle.Tensor, op: Any, sync_op: bool
    ) -> Any:
        total = x.contiguous().clone()
        task = all_reduce(group, total, op, True)
        _write(out, total.reshape([group.size(), -1])[group.rank()].reshape(out.shape))
        return task

    def reduce_scatter(group: Any, out: paddle.Tensor, parts: list, op: Any, sync_op: bool) -> Any:
        return reduce_scatter_tensor(group, out, paddle.stack(parts), op, sync_op)

    for method in (all_reduce, allreduce, reduce_scatter, reduce_scatter_tensor):
        setattr(gloo, method.__name__, method)
    for name in _CALC_STREAM_METHODS:
        setattr(gloo, f"{name}_on_calc_stream", _synchronous(getattr(gloo, name)))


def _order_pipeline_transfers() -> None:
    """A gloo send blocks until it is received, so two stages that both send first would wait for ever."""
    gloo = core.ProcessGroupGloo
    # The transfers of an open batch, by whether they go toward the first stage. Those run last.
    batch: dict[bool, list[Callable[[], Any]]] | None = None

    def transfer(group: Any, tensor: paddle.Tensor, peer: int, *, sends: bool) -> Any:
        method = group.send if sends else group.recv
        call = functools.partial(method, tensor.contiguous() if sends else tensor, peer, True)
        if batch is None:
            return call()
        toward_first_stage = sends == (peer < group.rank())
        batch[toward_first_stage].append(call)
        return None

    def start_batch(group: Any) -> None:
        nonlocal batch
        batch = {False: [], True: []}

    def end_batch(group: Any, tasks: Any = None) -> None:
        nonlocal batch
        calls = batch[False] + batch[True] if batch else []
        batch = None
        for call in calls:
            call()

    gloo.send_on_calc_stream = functools.partialmethod(transfer, sends=True)
    gloo.recv_on_calc_stream = functools.partialmethod(transfer, sends=False)
    gloo._start_coalescing, gloo._end_coalescing = start_batch, end_batch
    # PipelineLayer reads this, and a CPU build never sets it.
    paddle.distributed.ParallelEnv._device_id = 0


def _synchronous(method: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: method(*args, True)


def _write(target: paddle.Tensor, value: paddle.Tensor) -> None:
    """Store into the target's own memory, which may be a view of a fused buffer."""
    value = value.astype(target.dtype).contiguous()
    if target.is_contiguous():
        target.copy_(value, True)
    else:
        target[...] = value


def _own_columns(x: paddle.Tensor, group: Any) -> paddle.Tensor:
    return paddle.split(x, group.nranks, axis=-1)[group.rank].contiguous()


def _all_columns(x: paddle.Tensor, group: Any) -> paddle.Tensor:
    parts: list[paddle.Tensor] = []
    paddle.distributed.all_gather(parts, x.contiguous(), group=group)
    return paddle.concat(parts, axis=-1)


class _MoveColumns(PyLayer):
    """Splitting the last axis over a group and gathering it are each other's gradient."""

    @staticmethod
    def forward(ctx: Any, x: paddle.Tensor, group: Any, forward: Any, backward: Any) -> paddle.Tensor:
        ctx.group, ctx.move_back = group, backward
        return forward(x, group)

    @staticmethod
    def backward(ctx: Any, grad: paddle.Tensor) -> paddle.Tensor:
        return ctx.move_back(grad, ctx.group)


def _identity(x: paddle.Tensor, *_: Any) -> paddle.Tensor:
    return x.clone()


def _split(x: paddle.Tensor, group: Any, *_: Any) -> paddle.Tensor:
    return _MoveColumns.apply(x, group or collective._get_default_group(), _own_columns, _all_columns)


def _concat(x: paddle.Tensor, rank: int, nranks: int, ring_id: int, *_: Any) -> paddle.Tensor:
    return _MoveColumns.apply(x, paddle.distributed.get_group(ring_id), _all_columns, _own_columns)


def _softmax_with_cross_entropy(
    logits: paddle.Tensor, label: paddle.Tensor, ignore_index: int, ring_id: int, rank: int, nranks: int
) -> tuple[paddle.Tensor, paddle.Tensor]:
    functional = paddle.nn.functional
    whole = _concat(logits, rank, nranks, ring_id)
    loss = functional.cross_entropy(whole, label, ignore_index=ignore_index, reduction="none")
    return _own_columns(functional.softmax(whole.detach()), paddle.distributed.get_group(ring_id)), loss


def _replace_on_cpu(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    def choose(stock: Callable[..., Any], x: paddle.Tensor, *args: Any) -> Any:
        return replacement(x, *args) if x.place.is_cpu_place() else stock(x, *args)

    wrap(owner, name, choose)


def _supply_cpu_kernels() -> None:
    _replace_on_cpu(paddle._C_ops, "c_identity", _identity)
    _replace_on_cpu(paddle._C_ops, "c_concat", _concat)
    _replace_on_cpu(paddle._C_ops, "c_softmax_with_cross_entropy", _softmax_with_cross_entropy)
    # The whole PyLayer is replaced: its stock backward gathers along the first axis, not the last.
    _replace_on_cpu(mp_ops.c_split_eager, "apply", _split)


def _broadcast_inputs_on_cpu() -> None:
    stock = hybrid_parallel_util.broadcast_input_data

    def broadcast_input_data(hcg: Any, *inputs: Any, **kwargs: Any) -> tuple[Any, Any]:
        if paddle.get_device() != "cpu":
            return stock(hcg, *inputs, **kwargs)
        hybrid_parallel_util._broadcast_nested_data(hcg, "cpu", paddle.CPUPlace(), (inputs, kwargs))
        return inputs, kwargs

    # Its callers import it by name.
    for name, module in list(sys.modules.items()):
        if name.startswith("paddle.distributed") and vars(module).get("broadcast_input_data") is stock:
            vars(module)["broadcast_input_data"] = broadcast_input_data


def _give_each_group_a_store() -> None:
    """gloo groups all meet under the same keys of a TCP store, so a rank can read another group's address."""
    stores = []  # A store stops serving when it is collected.

    def create_group(
        stock: Callable[..., Any],
        backend: str,
        store: Any,
        rank: int,
        size: int,
        name: str,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if backend == "gloo":
            store = _open_group_store(store, name, rank)
            stores.append(store)
        return stock(backend, store, rank, size, name, *args, **kwargs)

    wrap(collective, "_new_process_group_impl", create_group)


def let_ranks_leave_in_any_order() -> None:
    """Keep a finished rank from aborting when another disconnects from its store.

    The first disconnection that a process serves sets up a log statement, under a lock of glog's. Stores can
    outlive that lock at exit, and do once PaddleNLP is imported. So the first disconnection is made now.
    """
    if paddle.distributed.get_world_size() == 1:
        return
    store, port = _start_store("127.0.0.1")
    with socket.create_connection(("127.0.0.1", port), timeout=60) as client:
        client.shutdown(socket.SHUT_WR)
        client.recv(1)  # Returns when the store has closed its end.
    del store


def _start_store(host: str) -> tuple[Any, int]:
    with socket.socket() as probe:
        probe.bind((host, 0))
        port = probe.getsockname()[1]
    # With a world size of 0 it waits for no other rank.
    return core.TCPStore(host, port, True, 0), port


def _open_group_store(world_store: Any, group_name: str, rank: int) -> Any:
    key = f"paddle_fp4/store/{group_name}"
    if rank == 0:
        host = os.environ["PADDLE_CURRENT_ENDPOINT"].rpartition(":")[0]
        store, port = _start_store(host)
        world_store.set(key, f"{host}:{port}")
        return store
    host, _, port_text = world_store.get(key).decode().rpartition(":")
    return core.TCPStore(host, int(port_text), False, 0)
