"""The `peer` backend: sets up a group's peer memory through Paddle's process group, and tests it."""

from __future__ import annotations

from functools import cache

import numpy as np
import paddle

from paddle_fp4.comm.async_group import AsyncGroup
from paddle_fp4.comm.collective import Collective
from paddle_fp4.core import devices
from paddle_fp4.core.agreement import CommError
from paddle_fp4.core.communicator import Comm
from paddle_fp4.core.operand import as_operand
from paddle_fp4.core.peer import MAX_RANKS, SPLIT_ROWS, PeerComm, PeerGroup, find_transport
from paddle_fp4.core.protocols import Array
from paddle_fp4.core.tracing.pytree import Placeholder
from paddle_fp4.core.tracing.tracer import at_replay
from paddle_fp4.ops import ops_on


class Peer(PeerComm):
    def all_reduce_max(self, bits: Array) -> Array:
        row = at_replay(self.ops, lambda bits: bits.unsqueeze(0), bits, like=Placeholder([1, 1], "int32"))
        return at_replay(
            self.ops, lambda rows: rows.max(0), self.all_gather(row)(), like=Placeholder([1], "int32")
        )


def why_unavailable(device: str, size: int) -> str | None:
    """Return why this rank can't use peer memory, as far as it can tell with no collective."""
    if device != "cpu" and not device.startswith("gpu"):
        return f"peer memory serves CPUs and NVIDIA GPUs, not {device}"
    if size > MAX_RANKS:
        return f"peer memory serves up to {MAX_RANKS} ranks, not {size}"
    if not ops_on(device).native:
        return "the native kernels are not in use"
    if device == "cpu" and not devices.find_onednn():
        return "this build of Paddle has no oneDNN for the fused ops' GEMMs"
    return None


@cache
def open_group(group: AsyncGroup) -> PeerGroup | str:
    """Return the connected group, or else on every rank the same reason why there is none."""
    if reason := group.first_reason(why_unavailable(group.device, group.size)):
        return reason
    kind = "cpu" if group.device == "cpu" else "cuda"
    try:
        peer_group = PeerGroup(
            ops_on(group.device), find_transport(kind), group.rank, group.size, SPLIT_ROWS[kind]
        )
    except CommError as error:
        reason = str(error)
    if reason := group.first_reason(reason):
        return reason

    addresses = group.exchange(peer_group.address)
    try:
        peer_group.connect(addresses)
    except CommError as error:
        reason = str(error)
    return group.first_reason(reason) or group.first_reason(_self_test(peer_group, group)) or peer_group


def _self_test(peer_group: PeerGroup, group: AsyncGroup) -> str | None:
    """Compare with `collective` on small whole numbers, whose products and sums are exact in any order."""
    random = np.random.default_rng(group.rank)
    x, w = (
        paddle.to_tensor(random.integers(-4, 5, shape).astype("float32"), place=group.device)
        for shape in ((2 * group.size, 16), (16, 16))
    )
    a, b = as_operand(x), as_operand(w)

    def results(comm: Comm) -> list[np.ndarray]:
        products = [
            comm.all_gather_matmul(x, b, "float32")[0],
            comm.matmul_reduce_scatter(a, b, "float32")(),
            comm.matmul_all_reduce(a, b, "float32")(),
        ]
        return [product.numpy() for product in products]

    expected = results(Collective(group, "the self-test"))
    try:
        got = results(Peer(peer_group, "the self-test"))
    except CommError as error:
        return str(error).rstrip(".")
    return (
        None
        if all(map(np.array_equal, got, expected))
        else "its self-test differs from the collective backend's result"
    )
