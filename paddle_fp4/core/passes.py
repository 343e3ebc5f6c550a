"""A layer's whole forward or backward as one call: the steps of `linear` or `mlp`, traced once and replayed.

What a forward saves, a prepared weight and a frozen weight are passed as FlatTrees. With `counts` of tokens,
each weight, history and seed has a first axis of experts, and the input's rows are sorted by expert.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from paddle_fp4.core import linear, mlp
from paddle_fp4.core.layer import (
    COLUMN_SEQUENCE,
    ROW_SEQUENCE,
    BackwardArgs,
    BackwardResult,
    ForwardArgs,
    ForwardResult,
    LayerConfig,
)
from paddle_fp4.core.protocols import Array, Ops
from paddle_fp4.core.tensor import QuantizedTensor
from paddle_fp4.core.tracing.programs import run_traced
from paddle_fp4.core.tracing.pytree import FlatTree, flatten
from paddle_fp4.core.weight import WeightForm, prepare_weight

# The arguments, fields and results that have a row for each token.
_ONE_ROW_PER_TOKEN = {"x": 1, "grad_input": 1, "grad_residual": 1, "outputs": 1, "grad_output": 1}


class PackedRows(NamedTuple):
    """An input that is quantized already: a QuantizedTensor's records, and how to read them."""

    records: Array
    format: str
    granularity: str
    cols: int
    dtype: str
    capacity: int

    def tensor(self, ops: Ops) -> QuantizedTensor:
        shape, buffers = [self.records.shape[0], self.cols], {"records": self.records}
        return QuantizedTensor(
            self.format, self.granularity, shape, self.dtype, buffers, ops, capacity=self.capacity
        )


def forward(
    ops: Ops,
    x: Array | PackedRows,
    linears: Sequence[ForwardArgs],
    dtype: str,
    counts: Sequence[int] | None = None,
) -> ForwardResult:
    """Run linears that read `x` or, if the last one's config has an activation, the MLP that they make."""
    arguments = {"x": x, "linears": linears, "dtype": dtype}
    if linears[0].comm is linears[-1].comm is None:
        return run_traced(ops, _forward, arguments, _ONE_ROW_PER_TOKEN, counts)
    return _run_on_ranks(ops, _forward, arguments, counts)


def backward(
    ops: Ops,
    saved: FlatTree,
    linears: Sequence[BackwardArgs],
    grad_residual: Array | None = None,
    counts: Sequence[int] | None = None,
) -> BackwardResult:
    """Run the backward of the `forward` that gave `saved`. The input's gradient includes `grad_residual`."""
    arguments = {"grad_residual": grad_residual, "linears": linears, "saved": saved}
    steps = mlp.backward if linears[-1].config.activation else linear.backward
    if linears[0].comm is linears[-1].comm is None:
        return run_traced(ops, steps, arguments, _ONE_ROW_PER_TOKEN, counts)
    return _run_on_ranks(ops, steps, arguments, counts)


def prepare(ops: Ops, config: LayerConfig, weight: Array, dtype: str, keep: str = "operands") -> FlatTree:
    """Quantize a weight for many forwards, which take the result in its place. See `reuse_weights`."""
    counts = [0] * weight.shape[0] if len(weight.shape) == 3 else None
    arguments = {"config": config, "weight": weight, "dtype": dtype, "keep": keep}
    return run_traced(ops, _prepare, arguments, {}, counts)


def _forward(ops: Ops, x: Any, linears: Sequence[ForwardArgs], dtype: str) -> ForwardResult:
    if isinstance(x, PackedRows):
        x = x.tensor(ops)
    steps = mlp.forward if linears[-1].config.activation else linear.forward
    result = steps(ops, x, linears, dtype)
    return result._replace(saved=flatten(result.saved, ops))


def _prepare(ops: Ops, config: LayerConfig, weight: Array, dtype: str, keep: str) -> FlatTree:
    forms: list[WeightForm] = ["forward", "backward"] if keep == "operands" else ["packed"]
    return flatten(prepare_weight(ops, config.recipe.scheme, weight, dtype, forms), ops)


def _run_on_ranks(
    ops: Ops, steps: Callable[..., Any], arguments: dict[str, Any], counts: Sequence[int] | None
) -> Any:
    linears = arguments["linears"]
    try:
        return run_traced(ops, steps, arguments, _rows_per_token(linears), counts)
    except BaseException:
        # The caller may go on, as a search for the largest batch does after running out of memory.
        for args in linears:
            if args.comm:
                args.comm.abandon()
        raise


def _rows_per_token(linears: Sequence[ForwardArgs] | Sequence[BackwardArgs]) -> dict[str, int]:
    """Under sequence parallelism, the input or the output has all ranks' tokens for each of this rank's."""
    rows, first, last = _ONE_ROW_PER_TOKEN, linears[0], linears[-1]
    if first.comm and first.config.layout == ROW_SEQUENCE:
        rows = rows | dict.fromkeys(("x", "grad_input", "grad_residual"), first.comm.size)
    if last.comm and last.config.layout == COLUMN_SEQUENCE:
        rows = rows | dict.fromkeys(("outputs", "grad_output"), last.comm.size)
    return rows
