"""Traces a function at its first call with each kind of arguments, and replays the program from then on."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from paddle_fp4.core.tracing.pytree import FlatTree, map_tensors
from paddle_fp4.core.tracing.tracer import Tracer

# For each device. A model needs a few for each shape of weight, whatever its numbers of tokens.
MAX_PROGRAMS = 1024

Result = TypeVar("Result")


def run_traced(
    ops: Any,
    function: Callable[..., Result],
    arguments: dict[str, Any],
    rows_per_token: dict[str, int],
    counts: Sequence[int] | None = None,
) -> Result:
    """Return `function(ops, **arguments)`, in one native call where there are native kernels.

    The arguments and the result are nested tuples, as `map_tensors` describes. The function receives each
    FlatTree among the arguments as the whole pytree.

    `rows_per_token` names the arguments, results and fields whose tensors grow with the number of tokens. One
    program serves any number. Any other change, of a shape, a dtype or a static value, is traced again.

    With `counts` of tokens, the function runs once for each expert. A tensor that grows with the tokens then
    holds the experts' rows one after another, and any other has a first axis of experts.
    """
    if counts is not None and not ops.groups_experts:
        return ops.for_each_expert(
            lambda own: run_traced(ops, function, own, rows_per_token), arguments, rows_per_token, counts
        )
    if not ops.native:
        return _run_eagerly(ops, function, arguments)
    signature, tensors = ops.runner.flatten_arguments(arguments, rows_per_token, FlatTree)
    key = function, counts is None, signature
    program = ops.programs.get(key)
    if program is None:
        program = _trace(ops, function, arguments, rows_per_token, for_experts=counts is not None)
        if len(ops.programs) >= MAX_PROGRAMS:
            oldest = next(iter(ops.programs))
            del ops.programs[oldest]
        ops.programs[key] = program
    return program.run(ops.runner, tensors, counts)


def _run_eagerly(ops: Any, function: Callable[..., Result], arguments: dict[str, Any]) -> Result:
    def unflatten(leaf: Any, _: int | None) -> Any:
        return leaf.unflatten(ops) if isinstance(leaf, FlatTree) else leaf

    return function(ops, **map_tensors(unflatten, arguments, {}))


def _trace(
    ops: Any,
    function: Callable[..., Any],
    arguments: dict[str, Any],
    rows_per_token: Mapping[str, int],
    for_experts: bool,
) -> Any:
    tracer = Tracer(ops, for_experts)
    stand_ins = map_tensors(tracer.argument, arguments, rows_per_token)
    return tracer.finish(function(tracer, **stand_ins))
