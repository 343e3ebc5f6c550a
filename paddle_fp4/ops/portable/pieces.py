"""Cuts a large matrix into pieces, so that an op's float32 temporaries stay under about 256 MiB."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence

import paddle
from paddle import Tensor

from paddle_fp4.paddle_api.tensors import copy_into, row_view

PIECE = 1 << 22  # the values in a piece. An op holds up to 64 bytes for each
_ALIGNMENT = 32  # so that no block or tile lies in two pieces

Span = range | None  # the rows or columns of a piece; None is the whole axis


def spans(count: int, width: int, pieces: int = 1) -> list[Span]:
    """Cut `count` rows, or columns, of `width` values each into spans of about `pieces * PIECE` values."""
    rows_that_fit = pieces * PIECE // max(width, 1)
    step = max(rows_that_fit // _ALIGNMENT, 1) * _ALIGNMENT
    if count <= step:
        return [None]
    return [range(start, min(start + step, count)) for start in range(0, count, step)]


def rows_of(x: Tensor, span: Span) -> Tensor:
    return x if span is None else row_view(x.contiguous(), span.start, span.stop)


def columns_of(x: Tensor, span: Span) -> Tensor:
    return x if span is None else x[:, span.start : span.stop].contiguous()


def concat_named_pieces(
    compute: Callable[[Span], dict[str, Tensor]], parts: Sequence[Span], shared: Collection[str] = ()
) -> dict[str, Tensor]:
    """Run `compute` on each span, and join each of its results along axis 0.

    The `shared` results are the same for every span. The others are copied into place one by one, because
    `concat` would hold them twice, and an NPU has none for uint8.
    """
    first, last = parts[0], parts[-1]
    piece = compute(first)
    if first is None or last is None:
        return piece
    results = dict(piece)
    rows_filled = {name: 0 for name in piece if name not in shared}
    for name in rows_filled:
        # A result may have fewer rows than its span, as the scales of tiles do.
        rows, *other_axes = piece[name].shape
        total_rows = math.ceil(last.stop * rows / first.stop)
        results[name] = paddle.empty([total_rows, *other_axes], piece[name].dtype)
    for span in parts:
        if span is not first:
            piece = compute(span)
        for name, start in rows_filled.items():
            rows_filled[name] += piece[name].shape[0]
            copy_into(row_view(results[name], start, rows_filled[name]), piece[name].contiguous(), False)
        piece = {}  # frees it before the next is computed
    return results


def concat_pieces(compute: Callable[[Span], Tensor], parts: Sequence[Span]) -> Tensor:
    """`concat_named_pieces`, for one result."""
    return concat_named_pieces(lambda span: {"out": compute(span)}, parts)["out"]
