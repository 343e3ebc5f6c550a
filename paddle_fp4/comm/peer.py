"""The `peer` backend: sets up a group's peer memory through Paddle's process group, and tries it out."""

from __future__ import annotations

from functools import cache

import numpy as np
import paddle

from paddle_fp4.comm.collective import Collective
from paddle_fp4.comm.wire import Wire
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
    """Say what this rank can tell by itself against peer memory."""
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
def open_group(wire: Wire) -> PeerGroup | str:
    """Return the connected group, or else on every rank the same reason why there is none."""
    if reason := wire.first_reason(why_unavailable(wire.device, wire.size)):
        return reason
    kind = "cpu" if wire.device == "cpu" else "cuda"
    try:
        group = PeerGroup(ops_on(wire.device), find_transport(kind), wire.rank, wire.size, SPLIT_ROWS[kind])
    except CommError as error:
        reason = str(error)
    if reason := wire.first_reason(reason):
        return reason

    addresses = wire.exchange(group.address)
    try:
        group.connect(addresses)
    except CommError as error:
        reason = str(error)
    return wire.first_reason(reason) or wire.first_reason(_try_out(group, wire)) or group


def _try_out(group: PeerGroup, wire: Wire) -> str | None:
    """Compare with `collective` on small whole numbers, whose products and sums are exact in any order."""
    random = np.random.default_rng(wire.rank)
    x, w = (
        paddle.to_tensor(random.integers(-4, 5, shape).astype("float32"), place=wire.device)
        for shape in ((2 * wire.size, 16), (16, 16))
    )
    a, b = as_operand(x), as_operand(w)

    def results(comm: Comm) -> list[np.ndarray]:
        products = [
            comm.all_gather_matmul(x, b, "float32")[0],
            comm.matmul_reduce_scatter(a, b, "float32")(),
            comm.matmul_all_reduce(a, b, "float32")(),
        ]
        return [product.numpy() for product in products]

    expected = results(Collective(wire, "a trial"))
    try:
        got = results(Peer(group, "a trial"))
    except CommError as error:
        return str(error).rstrip(".")
    return None if all(map(np.array_equal, got, expected)) else "its trial gave another result than theirs"
