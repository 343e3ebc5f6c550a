"""The KL divergence of a model's predictions from a teacher's, a few tokens at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import paddle
from paddle import Tensor

from paddle_fp4.ops.autograd import Step, apply_step, needs_gradient
from paddle_fp4.paddle_api.amp import exact_ops

_PIECE = 1 << 22  # logits that are held in float32 at a time


def mean_divergence(
    logits: Tensor, places: Tensor, teacher: Callable[[Tensor], Tensor], group: Any = None
) -> Tensor:
    """The mean of KL(teacher || model) over the rows `places` of `logits`, [tokens, vocabulary].

    `teacher` gives its logits for some of those rows. With a `group`, each rank has a part of the vocabulary.
    """
    total, count = paddle.zeros([], "float32"), places.shape[0]
    # Not yet divided by the count, which would underflow in float16 ahead of the loss's scale.
    gaps = paddle.zeros_like(logits) if needs_gradient(logits) else None
    rows = max(_PIECE // logits.shape[1], 1)
    for start in range(0, count, rows):
        piece = places[start : start + rows]
        with paddle.no_grad():
            theirs = teacher(piece)
        with exact_ops():
            log_p, log_q = (_log_softmax(x, group) for x in (theirs, logits.gather(piece)))
            p = log_p.exp()
            total += (p * (log_p - log_q)).sum()
            if gaps is not None:
                paddle.scatter_(gaps, piece, (log_q.exp() - p).astype(gaps.dtype))
    if group is not None:
        paddle.distributed.all_reduce(total, group=group)
    share = 1 / max(count, 1)
    return total * share if gaps is None else apply_step(_Known(share), logits, total, gaps)[0]


def _log_softmax(logits: Tensor, group: Any) -> Tensor:
    # On a CPU, the time of Paddle's own grows with the square of the vocabulary.
    logits = logits.astype("float32")
    total = logits.logsumexp(-1, keepdim=True)
    if group is not None:
        parts: list[Tensor] = []
        paddle.distributed.all_gather(parts, total, group=group)
        total = paddle.concat(parts, -1).logsumexp(-1, keepdim=True)
    return logits - total


class _Known(Step):
    """A sum whose gradient has been worked out with it."""

    def __init__(self, share: float) -> None:
        self._share = share

    def forward(self, _: Tensor, total: Tensor, gaps: Tensor) -> tuple[Sequence[Tensor], Tensor]:
        return [total * self._share], gaps

    def backward(self, gaps: Tensor, gradient: Tensor) -> Sequence[Tensor | None]:
        return gaps * (gradient * self._share).astype(gaps.dtype), None, None
