"""Runs a traced function for each expert in a Python loop, where a native program can't run them together."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import paddle
from paddle import Tensor

from paddle_fp4.core.tracing.pytree import FlatTree, TreeDef, map_tensors
from paddle_fp4.paddle_api.tensors import row_view


class _TreePerExpert(TreeDef):
    """The treedef of a FlatTree that holds each expert's own tensors, one expert after another."""

    def __init__(self, trees: Sequence[FlatTree]) -> None:
        self.treedefs = [tree.treedef for tree in trees]
        self.spans = _spans([len(tree.tensors) for tree in trees])

    def of_expert(self, tensors: tuple[Tensor, ...], expert: int) -> FlatTree:
        start, stop = self.spans[expert]
        return FlatTree(self.treedefs[expert], tensors[start:stop])


def _spans(lengths: Sequence[int]) -> list[tuple[int, int]]:
    return list(pairwise([0, *accumulate(lengths)]))


def rows_between(x: Tensor, start: int, stop: int) -> Tensor:
    return row_view(x, start, stop) if stop > start else paddle.empty([0, *x.shape[1:]], x.dtype)


def of_expert(stacked: Tensor, expert: int) -> Tensor:
    """Return one expert's part as a view, so that a weight's gradient can be added into it."""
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
    function: Callable[[Any], Any], arguments: Any, rows_per_token: Mapping[str, int], counts: Sequence[int]
) -> Any:
    """Call `function` on each expert's part of the arguments, and join the results. See `run_traced`."""
    arguments = map_tensors(lambda x, rows: x if rows is None else x.contiguous(), arguments, rows_per_token)
    results = [
        function(_arguments_of_expert(arguments, rows_per_token, expert, span))
        for expert, span in enumerate(_spans(counts))
    ]
    parts_of_each_leaf = zip(*map(_leaves, results), strict=True)
    return map_tensors(lambda _, rows: _join(next(parts_of_each_leaf), rows), results[0], rows_per_token)


def _arguments_of_expert(
    arguments: Any, rows_per_token: Mapping[str, int], expert: int, span: tuple[int, int]
) -> Any:
    def select(leaf: Tensor | FlatTree, rows: int | None) -> Tensor | FlatTree:
        if not isinstance(leaf, FlatTree):
            return of_expert(leaf, expert) if rows is None else rows_between(leaf, *span)
        if isinstance(leaf.treedef, _TreePerExpert):
            return leaf.treedef.of_expert(leaf.tensors, expert)
        return FlatTree(leaf.treedef, tuple(of_expert(tensor, expert) for tensor in leaf.tensors))

    return map_tensors(select, arguments, rows_per_token)


def _leaves(result: Any) -> list[Tensor | FlatTree]:
    leaves = []
    map_tensors(lambda leaf, _: leaves.append(leaf), result, {})
    return leaves


def _join(parts: Sequence[Any], rows: int | None) -> Tensor | FlatTree:
    if isinstance(parts[0], FlatTree):
        return FlatTree(_TreePerExpert(parts), tuple(tensor for part in parts for tensor in part.tensors))
    return stack(parts) if rows is None else end_to_end(parts)
