"""Sends tokens to their experts' ranks, packed or not, and their results and gradients back."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from paddle_fp4.comm.backends import async_group_of, resolve_group
from paddle_fp4.comm.rows import check_gatherable, from_records, read_counts, to_records
from paddle_fp4.config.errors import check_switch
from paddle_fp4.core.agreement import CallContext, Description
from paddle_fp4.core.meter import meter
from paddle_fp4.core.settings import Settings
from paddle_fp4.core.tensor import Matrix, QuantizedTensor, dtype_name, message_of, with_message
from paddle_fp4.ops.autograd import AutogradCall, apply_call, link_of, needs_gradient, passed_through
from paddle_fp4.ops.checks import check_float
from paddle_fp4.paddle_api.amp import exact_ops


def all_to_all(
    x: Matrix, send_counts: Any, recv_counts: Any, group: Any = None, *, reverse: bool = False
) -> Matrix:
    """Send tokens to their experts' ranks, and return the tokens that come in.

    Args:
        x: [tokens, width], sorted by destination. A QuantizedTensor stays packed.
        send_counts: The rows for each rank: [ranks], or [ranks, experts on a rank].
        recv_counts: The rows from each rank, in the same shape. With experts, the result is sorted by expert.
        group: The ranks that take part. None is the default group.
        reverse: Take the same counts, and send rows back where they came from.

    Returns:
        The rows received, as a tensor or a QuantizedTensor like `x`. Gradients flow back through it.

    Example:
        >>> tokens = fp4.all_to_all(paddle.randn([6, 32]), [6], [6])  # on one rank
        >>> list(tokens.shape)
        [6, 32]
    """
    check_float("x", x, quantized=True)
    check_switch("reverse", reverse)
    if len(x.shape) != 2:
        raise ValueError(f"x has shape {list(x.shape)}. It must be a matrix, with a row for each token.")
    if isinstance(x, QuantizedTensor):
        check_gatherable(x)
    group = resolve_group(group)
    ranks = 1 if group is None else group.nranks
    sent = read_counts("send_counts", send_counts, None if reverse else x.shape[0])
    received = read_counts("recv_counts", recv_counts, x.shape[0] if reverse else None)
    if sent.shape != received.shape or sent.ndim > 2 or len(sent) != ranks:
        raise ValueError(
            f"send_counts={sent.tolist()} and recv_counts={received.tolist()} must both be [{ranks}], or "
            f"[{ranks}, experts on a rank]."
        )
    if group is None:
        if (sent != received).any():
            raise ValueError(
                f"On one rank, send_counts={sent.tolist()} must equal recv_counts={received.tolist()}."
            )
        return x
    route = _Route(group, sent.reshape(ranks, -1), received.reshape(ranks, -1), Settings.from_env().timeout)
    exchange = _Exchange(route, reverse)
    if not isinstance(x, QuantizedTensor):
        return apply_call(exchange, x)[0]
    with exact_ops():
        packed = to_records(x)
        outliers = f" with {x.capacity} {x.dtype} outliers" if x.capacity else ""
        records = exchange.route.move(message_of(packed), reverse, f"{x.format}{outliers}", x.shape[1])
        moved = from_records(with_message(packed, records))
    exchange.is_link, link = True, link_of(x)
    return replace(moved, link=apply_call(exchange, link)[0] if needs_gradient(link) else None)


@dataclass(frozen=True)
class _Route:
    """Which rows go to which rank."""

    group: Any
    sent: np.ndarray  # [ranks, experts on a rank]
    received: np.ndarray
    timeout: float

    def move(self, rows: Tensor, reverse: bool, kind: str = "", cols: int | None = None) -> Tensor:
        """Send the rows. For packed ones, `kind` and `cols` say what they stand for."""
        group = async_group_of(self.group)
        sent, received = self.sent.sum(1).tolist(), self.received.sum(1).tolist()
        width = rows.shape[1]
        context = CallContext(group.size, "rows")
        context.timeout = self.timeout
        call = Description(f"all_to_all of {kind or dtype_name(rows.dtype)}", [width], context)
        outgoing = received if reverse else sent
        leaving = sum(outgoing) - outgoing[group.rank]
        meter.count_sent(leaving * width * rows.element_size(), leaving * (cols or width) * 2)
        if reverse:
            return group.all_to_all(self._reordered(rows, reverse), received, sent, call)()
        return self._reordered(group.all_to_all(rows, sent, received, call)(), reverse)

    def _reordered(self, rows: Tensor, reverse: bool) -> Tensor:
        """Rows arrive sorted by rank, and then by expert. This swaps the two orders."""
        ranks, experts = self.received.shape
        if experts == 1 or not rows.shape[0]:
            return rows
        order = np.argsort(
            np.tile(np.arange(experts, dtype="int16"), ranks).repeat(self.received.ravel()), kind="stable"
        )
        if reverse:
            order = _inverse(order)
        return rows.gather(paddle.to_tensor(order, place=rows.place))


def _inverse(permutation: np.ndarray) -> np.ndarray:
    inverse = np.empty_like(permutation)
    inverse[permutation] = np.arange(len(permutation))
    return inverse


class _Exchange(AutogradCall):
    is_link = False  # the input is a QuantizedTensor's gradient link, whose rows have already been sent

    def __init__(self, route: _Route, reverse: bool) -> None:
        self.route, self.reverse = route, reverse

    def forward(self, x: Tensor) -> tuple[list[Tensor], None]:
        return [passed_through(x) if self.is_link else self.route.move(x, self.reverse)], None

    def backward(self, _: None, grad: Tensor) -> list[Tensor]:
        return [self.route.move(grad, not self.reverse)]
