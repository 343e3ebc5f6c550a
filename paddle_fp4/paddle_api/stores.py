"""Mends two races in the TCP stores through which Paddle's ranks meet."""

from __future__ import annotations

import functools
import os
import socket
from typing import Any

import paddle
from paddle.base import core
from paddle.distributed import collective


def give_each_group_a_store() -> None:
    """gloo groups all meet under the same store keys, so a rank can read another group's address."""
    create = collective._new_process_group_impl
    stores = []  # A store stops serving when it is collected.

    @functools.wraps(create)
    def create_group(backend: str, store: Any, rank: int, size: int, name: str, *args: Any, **kw: Any) -> Any:
        if backend == "gloo":
            store = _open_group_store(store, name, rank)
            stores.append(store)
        return create(backend, store, rank, size, name, *args, **kw)

    collective._new_process_group_impl = create_group


def let_ranks_leave_in_any_order() -> None:
    """Keep a finished rank from aborting when another disconnects from its store.

    The first disconnection that a process serves sets up a log statement, under a lock of glog's. Stores can
    outlive that lock at exit, and do once PaddleNLP is imported. So the first disconnection is made now.
    """
    if paddle.distributed.get_world_size() == 1:
        return
    store, port = _serve("127.0.0.1")
    with socket.create_connection(("127.0.0.1", port), timeout=60) as client:
        client.shutdown(socket.SHUT_WR)
        client.recv(1)  # Returns when the store has closed its end.
    del store


def _serve(host: str) -> tuple[Any, int]:
    with socket.socket() as probe:
        probe.bind((host, 0))
        port = probe.getsockname()[1]
    # With a world size of 0 it waits for no other rank.
    return core.TCPStore(host, port, True, 0), port


def _open_group_store(world_store: Any, group_name: str, rank: int) -> Any:
    key = f"paddle_fp4/store/{group_name}"
    if rank == 0:
        host = os.environ["PADDLE_CURRENT_ENDPOINT"].rpartition(":")[0]
        store, port = _serve(host)
        world_store.set(key, f"{host}:{port}")
        return store
    host, _, port_text = world_store.get(key).decode().rpartition(":")
    return core.TCPStore(host, int(port_text), False, 0)
