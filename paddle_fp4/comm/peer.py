"""The `peer` backend: sets up a group's peer memory through Paddle's process group, tests it and uses it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
import paddle

from paddle_fp4.comm.async_group import AsyncGroup, Wait
from paddle_fp4.comm.collective import Collective, SumArgs, Untraced, report_fallback
from paddle_fp4.core import devices
from paddle_fp4.core.agreement import CallContext, CommError, Description, PeerBufferError, describe_gather
from paddle_fp4.core.communicator import Comm
from paddle_fp4.core.meter import meter
from paddle_fp4.core.operand import Operand, as_operand
from paddle_fp4.core.peer import (
    MAX_RANKS,
    SPARE_PROCESSORS,
    SPLIT_ROWS,
    PeerComm,
    PeerGroup,
    find_transport,
)
from paddle_fp4.core.protocols import Array
from paddle_fp4.core.tensor import Matrix, message_of
from paddle_fp4.ops import ops_on
from paddle_fp4.paddle_api.fleet import is_destroyed

T = TypeVar("T")

# Rows and columns of the self-test's messages. A GPU's copies must take long enough for a kernel that fails
# to wait to read them too early. A CPU does everything in order.
SELF_TEST_SHAPES = {"cpu": (256, 512), "gpu": (4096, 2048)}
SELF_TEST_WIRES = (16, 8, 16, 8)  # a round for each. Later ones find the earlier ones' data in the buffers
_NARROW = 32  # the GEMMs' other size, which keeps them short

_opened: dict[AsyncGroup, PeerGroup | str] = {}


class Peer(Untraced):
    """If a rank has no memory for a buffer, all ranks go on with standard collectives from that call on."""

    name = "peer"

    def __init__(self, group: AsyncGroup, context: CallContext, peer_group: PeerGroup) -> None:
        super().__init__(group, context)
        self.peer_group = peer_group
        self._fused = PeerComm(peer_group, context)

    def abandon(self) -> None:
        super().abandon()
        self._fused.abandon()

    def all_gather_matmul(
        self,
        x: Matrix,
        w: Operand,
        dtype: str,
        bias: Array | None = None,
        keep: bool = True,
        is_gradient: bool = False,
    ) -> tuple[Array, Matrix | None]:
        call = describe_gather(x, self.context, is_gradient)
        result = self._try(call, lambda: self._fused.all_gather_matmul(x, w, dtype, bias, keep, is_gradient))
        return result or super().all_gather_matmul(x, w, dtype, bias, keep, is_gradient)

    def all_gather(self, x: Matrix, is_gradient: bool = False) -> Wait[Matrix]:
        call = describe_gather(x, self.context, is_gradient)
        wait = self._try(call, lambda: self._fused.all_gather(x, is_gradient))
        return wait or super().all_gather(x, is_gradient)

    def _sum(self, args: SumArgs) -> Wait[Array]:
        start, call = getattr(self._fused, args.operation), self._describe(args)
        wait = self._try(
            call, lambda: start(args.a, args.b, args.dtype, args.bias, args.addend, args.partial)
        )
        return self._track(call, wait) if wait else super()._sum(args)

    def _reduce_max(self, bits: Array) -> Array:
        wait = self._try(None, lambda: self._fused.all_gather(bits.unsqueeze(0)))
        return message_of(wait()).max(0) if wait else super()._reduce_max(bits)

    def _spare_processors(self, in_flight: Sequence[Description], weight_size: int) -> int:
        if self.peer_group.has_fallen_back:
            return super()._spare_processors(in_flight, weight_size)
        adds_meanwhile = any(call.operation.startswith("matmul_all_reduce") for call in in_flight)
        return SPARE_PROCESSORS if adds_meanwhile else 0

    def _try(self, call: Description | None, start: Callable[[], T]) -> T | None:
        """Start a fused operation. Return None, on every rank alike, if it has to take the standard way."""
        peer_group = self.peer_group
        if peer_group.has_fallen_back:
            return None
        sent_before = peer_group.bytes_sent
        try:
            result = start()
        except PeerBufferError as error:
            peer_group.has_fallen_back = True
            report_fallback("peer", f"there is no buffer for {call or 'a call'}, on {error}")
            return None
        meter.count_sent(peer_group.bytes_sent - sent_before, call.bf16_bytes if call else 0)
        return result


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


def open_group(group: AsyncGroup) -> PeerGroup | str:
    """Return the connected group, or else on every rank the same reason why there is none."""
    if group not in _opened:
        _close_destroyed_groups()
        _opened[group] = _connect(group)
    return _opened[group]


def group_in_use(group: AsyncGroup) -> PeerGroup | None:
    """Return the peer group through which these ranks' calls go, if they have opened one."""
    opened = _opened.get(group)
    return opened if isinstance(opened, PeerGroup) and not opened.has_fallen_back else None


def _close_destroyed_groups() -> None:
    """Paddle tells no one when it destroys a group. GPU ranks could free its buffers only together."""
    for group, opened in _opened.items():
        if isinstance(opened, PeerGroup) and group.device == "cpu" and is_destroyed(group.paddle_group):
            opened.close()


def _connect(group: AsyncGroup) -> PeerGroup | str:
    if reason := group.first_reason(why_unavailable(group.device, group.size)):
        return reason
    kind = "cpu" if group.device == "cpu" else "cuda"
    try:
        transport = find_transport(kind)
        peer_group = PeerGroup(ops_on(group.device), transport, group.rank, group.size, SPLIT_ROWS[kind])
    except CommError as error:
        reason = str(error)
    if reason := group.first_reason(reason):
        return reason

    addresses = group.exchange(peer_group.address)
    try:
        peer_group.connect(addresses)
    except CommError as error:
        reason = str(error)
    if reason := group.first_reason(reason):
        return reason
    with meter.paused():
        reason = _self_test(peer_group, group, *SELF_TEST_SHAPES["gpu" if "gpu" in group.device else "cpu"])
    return group.first_reason(reason) or peer_group


def _self_test(peer_group: PeerGroup, group: AsyncGroup, rows: int, cols: int) -> str | None:
    """Compare with `collective` on small whole numbers, whose products and sums are exact in any order."""
    random = np.random.default_rng(group.rank)
    own_rows = -(-rows // group.size)

    def draw(*shape: int) -> paddle.Tensor:
        values = random.integers(-4, 5, shape, dtype="int8").astype("float32")
        return paddle.to_tensor(values, place=group.device)

    def new_round(wire: int) -> tuple[CallContext, Callable[[Comm | PeerComm], list[paddle.Tensor]]]:
        context = CallContext(group.size, "the self-test", wire)
        context.timeout = group.timeout
        x, w = draw(own_rows, cols), as_operand(draw(_NARROW, cols))
        a, b = as_operand(draw(own_rows * group.size, _NARROW)), as_operand(draw(cols, _NARROW))

        def run(comm: Comm | PeerComm) -> list[paddle.Tensor]:
            _, gathered = comm.all_gather_matmul(x, w, "float32", is_gradient=True)
            product, _ = comm.all_gather_matmul(x, w, "float32", keep=False)
            scattered = comm.matmul_reduce_scatter(a, b, "float32")()
            return [gathered, product, scattered, comm.matmul_all_reduce(a, b, "float32")()]

        return context, run

    rounds = [new_round(wire) for wire in SELF_TEST_WIRES]
    results, reason = [], None
    try:
        # Back to back, as in training: reading a result would let the device catch up.
        results = [run(PeerComm(peer_group, context)) for context, run in rounds]
    except CommError as error:
        reason = str(error).rstrip(".")
    if reason := group.first_reason(reason):
        return reason
    agrees = True
    for (context, run), got in zip(rounds, results, strict=True):
        for own, expected in zip(got, run(Collective(group, context)), strict=True):
            agrees &= np.array_equal(own.numpy(), expected.numpy())
    return None if agrees else "its self-test differs from the collective backend's result"
