"""The KL divergence of a model's predictions from a teacher's, computed in chunks to save memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import paddle
from paddle import Tensor

from paddle_fp4.ops.autograd import AutogradCall, apply_call, needs_gradient
from paddle_fp4.paddle_api.amp import exact_ops

_CHUNK_VALUES = 1 << 22  # logits that are held in float32 at a time


def mean_divergence(
    logits: Tensor, positions: Tensor, teacher: Callable[[Tensor], Tensor], group: Any = None
) -> Tensor:
    """The mean of KL(teacher || model) over the rows `positions` of `logits`, [tokens, vocabulary].

    `teacher` returns its logits for some of those rows. With a `group`, the vocabulary is sharded over it.
    """
    total, count = paddle.zeros([], "float32"), positions.shape[0]
    # Divided by the count only in backward: before loss scaling, that would underflow in float16.
    grad_logits = paddle.zeros_like(logits) if needs_gradient(logits) else None
    rows = max(_CHUNK_VALUES // logits.shape[1], 1)
    for start in range(0, count, rows):
        chunk = positions[start : start + rows]
        with paddle.no_grad():
            teacher_logits = teacher(chunk)
        with exact_ops():
            log_p, log_q = (_log_softmax(x, group) for x in (teacher_logits, logits.gather(chunk)))
            p = log_p.exp()
            total += (p * (log_p - log_q)).sum()
            if grad_logits is not None:
                paddle.scatter_(grad_logits, chunk, (log_q.exp() - p).astype(grad_logits.dtype))
    if group is not None:
        paddle.distributed.all_reduce(total, group=group)
    scale = 1 / max(count, 1)
    if grad_logits is None:
        return total * scale
    (mean,) = apply_call(_PrecomputedGradient(scale), logits, total, grad_logits)
    return mean


def _log_softmax(logits: Tensor, group: Any) -> Tensor:
    # On a CPU, Paddle's log_softmax takes time quadratic in the vocabulary.
    logits = logits.astype("float32")
    total = logits.logsumexp(-1, keepdim=True)
    if group is not None:
        parts: list[Tensor] = []
        paddle.distributed.all_gather(parts, total, group=group)
        total = paddle.concat(parts, -1).logsumexp(-1, keepdim=True)
    return logits - total


class _PrecomputedGradient(AutogradCall):
    """Scales a sum, and attaches the gradient that was computed along with it."""

    def __init__(self, scale: float) -> None:
        self._scale = scale

    def forward(self, _: Tensor, total: Tensor, grad_logits: Tensor) -> tuple[Sequence[Tensor], Tensor]:
        return [total * self._scale], grad_logits

    def backward(self, grad_logits: Tensor, gradient: Tensor) -> Sequence[Tensor | None]:
        return grad_logits * (gradient * self._scale).astype(grad_logits.dtype), None, None
