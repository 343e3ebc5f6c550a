"""A pass over experts as a loop. core/passes.py says how its arrays hold them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import paddle
from paddle import Tensor

from paddle_fp4.paddle_api.tensors import row_view


class _Apart:
    """The form of a bundle that holds each expert's own arrays, one expert after another."""

    def __init__(self, bundles: Sequence[Any]) -> None:
        self.forms = [form for form, _ in bundles]
        self.ends = [0, *accumulate(len(arrays) for _, arrays in bundles)]


def rows_between(x: Tensor, start: int, stop: int) -> Tensor:
    return row_view(x, start, stop) if stop > start else paddle.empty([0, *x.shape[1:]], x.dtype)


def of_expert(stacked: Tensor, expert: int) -> Tensor:
    """A view, into which a weight's gradient can be added."""
    return row_view(stacked.contiguous(), expert, expert + 1).reshape(stacked.shape[1:])


def end_to_end(parts: Sequence[Tensor]) -> Tensor:
    """`concat`, which an NPU lacks for uint8."""
    whole, start = paddle.empty([sum(x.shape[0] for x in parts), *parts[0].shape[1:]], parts[0].dtype), 0
    for x in parts:
        if 0 not in x.shape:
            row_view(whole, start, start + x.shape[0]).copy_(x.contiguous(), False)
        start += x.shape[0]
    return whole


def stack(parts: Sequence[Tensor]) -> Tensor:
    return end_to_end(parts).reshape([len(parts), *parts[0].shape])


def for_each_expert(
    run: Callable[[tuple[Any, ...]], Sequence[Any]],
    arguments: Sequence[Any],
    counts: Sequence[int],
    arguments_by_row: int,
    results_by_row: slice,
) -> list[Any]:
    """The first `arguments_by_row` arguments, and `results_by_row`, have a row for each token."""
    starts = [0, *accumulate(counts)]
    by_row = [x if x is None else x.contiguous() for x in arguments[:arguments_by_row]]
    passes = [
        run(
            (
                *(x if x is None else rows_between(x, *starts[expert : expert + 2]) for x in by_row),
                *(_own(x, expert) for x in arguments[arguments_by_row:]),
            )
        )
        for expert in range(len(counts))
    ]
    joined = range(len(passes[0]))[results_by_row]
    return [_whole(parts, i in joined) for i, parts in enumerate(zip(*passes, strict=True))]


def _own(argument: Any, expert: int) -> Any:
    if not isinstance(argument, tuple):
        return argument if argument is None else of_expert(argument, expert)
    form, arrays = argument
    if isinstance(form, _Apart):
        return form.forms[expert], tuple(arrays[form.ends[expert] : form.ends[expert + 1]])
    return form, tuple(of_expert(array, expert) for array in arrays)


def _whole(parts: Sequence[Any], by_row: bool) -> Any:
    if parts[0] is None:
        return None
    if isinstance(parts[0], tuple):
        return _Apart(parts), tuple(array for _, arrays in parts for array in arrays)
    return end_to_end(parts) if by_row else stack(parts)
