"""A layer's whole forward or backward as one call on flat arguments: recorded once, then replayed natively.

An argument or a result is None, an array, or a bundle of arrays. Where there are no native kernels, the same
steps run directly.

With `counts` of tokens, the pass runs once for each of that many experts, still in one call. An array with
a row for each token then holds the experts' rows in turn, and any other has a first axis of experts.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from paddle_fp4.core import linear, mlp
from paddle_fp4.core.linear import Gradient, Needs, Plan, Projection
from paddle_fp4.core.protocols import Array, Ops
from paddle_fp4.core.quantize import History, Noise
from paddle_fp4.core.source import Source
from paddle_fp4.core.tensor import QuantizedTensor
from paddle_fp4.core.tracing.pytree import Bundle, bundle, is_array
from paddle_fp4.core.tracing.tracer import TOKENS, Size, Tracer
from paddle_fp4.core.weight import prepare_weight

# Programs for each device. A model needs a few for each shape of weight, whatever its numbers of tokens.
MAX_PROGRAMS = 1024

Counts = Sequence[int] | None


class Records(NamedTuple):
    """What is needed to read an input that comes packed, as the one buffer of a joined QuantizedTensor."""

    format: str
    granularity: str
    cols: int
    dtype: str
    capacity: int

    def matrix(self, records: Array, ops: Ops) -> QuantizedTensor:
        shape, buffers = [records.shape[0], self.cols], {"records": records}
        return QuantizedTensor(*self[:2], shape, self.dtype, buffers, ops, capacity=self.capacity)


@dataclass(frozen=True, eq=False)
class Block:
    """Linears that read one input and, in an MLP, one more that reads their activation. See `block`."""

    plan: Plan
    needs: tuple[Needs, ...]  # of each linear
    second: Plan | None = None  # the MLP's last linear
    activation: str = ""
    checkpoint_lvl: int = 0
    save_fp8: bool = False
    packed_input: Records | None = None

    @cached_property
    def communicates(self) -> bool:
        return any(plan and plan.comm for plan in (self.plan, self.second))

    @cached_property
    def has_input_history(self) -> bool:
        return any(
            spec.has_history for plan in (self.plan, self.second) if plan for spec in plan.scheme.input
        )

    @cached_property
    def _input_rows(self) -> Size:
        return TOKENS * (self.plan.ranks.size if self.plan.layout == linear.ROW_SEQUENCE else 1)

    @cached_property
    def _gradient_rows(self) -> tuple[Size, ...]:
        """Those of the residual's gradient, and of each output's."""
        if self.second:
            return TOKENS, TOKENS
        gathers = self.plan.layout == linear.COLUMN_SEQUENCE
        return self._input_rows, *[TOKENS * (self.plan.ranks.size if gathers else 1)] * len(self.needs)

    def on(self, ops: Ops) -> Block:
        return replace(self, plan=self.plan.on(ops), second=self.second and self.second.on(ops))

    def forward(self, *arguments: Any, counts: Counts = None) -> Sequence[Any]:
        """Take x, the two inputs' histories, and each linear's weight and bias.

        Return the bundle to save, the two advanced histories, and the outputs.
        """
        return _perform(
            self.plan.ops, Block._forward, self, arguments, (self._input_rows,), counts, slice(3, None)
        )

    def backward(self, *arguments: Any, counts: Counts = None) -> Sequence[Any]:
        """Take the residual's and the outputs' gradients, the saved bundle, and for each linear its
        gradient's history, its seed, and the array that its weight's gradient is added into.

        Return the input's gradient, and for each linear two gradients and the advanced history.
        """
        return _perform(
            self.plan.ops, Block._backward, self, arguments, self._gradient_rows, counts, slice(1)
        )

    def _forward(self, x: Array, first: Array, second: Array, *parameters: Any) -> Sequence[Any]:
        histories, weights, biases = (_history(first), _history(second)), parameters[::2], parameters[1::2]
        saved: Any
        if self.packed_input:
            x = self.packed_input.matrix(x, self.plan.ops)
        if self.second:
            y, saved = mlp.forward(self._mlp, x, weights, biases, self.needs, histories)
            outputs = [y]
        else:
            projections = list(map(Projection, weights, biases, self.needs))
            outputs, saved = linear.forward_shared(self.plan, Source(x), projections, histories[0])
        return saved, *(history and history.value for history in histories), *outputs

    def _backward(self, addend: Array, *arguments: Any) -> Sequence[Any]:
        count = len(self._gradient_rows) - 1
        grads, saved, states = arguments[:count], arguments[count], arguments[count + 1 :]
        histories, targets = list(map(_history, states[::3])), states[2::3]
        noises = [None if seed is None else Noise(seed, self.plan.salt) for seed in states[1::3]]
        if self.second:
            results = mlp.backward(self._mlp, saved, grads[0], self.needs, histories, noises, addend, targets)
        else:
            gradients = list(map(Gradient, map(Source, grads), self.needs, histories, noises, targets))
            results = linear.backward_shared(self.plan, saved, gradients, addend)
        flat = [results[0].input]
        for result, history in zip(results, histories, strict=True):
            flat += result.weight, result.bias, history and history.value
        return flat

    @property
    def _mlp(self) -> mlp.MlpPlan:
        assert self.second
        return mlp.MlpPlan(self.plan, self.second, self.activation, self.checkpoint_lvl, self.save_fp8)


block = lru_cache(maxsize=MAX_PROGRAMS)(Block)


def prepare(plan: Plan, weight: Array, keep: str = "operands") -> Bundle:
    """Return a weight, packed or as both operands, which `Block.forward` takes in the weight's place."""
    counts = [0] * weight.shape[0] if len(weight.shape) == 3 else None
    return _perform(plan.ops, _operands if keep == "operands" else _packed, plan, (weight,), (), counts)[0]


def _operands(plan: Plan, weight: Array) -> Sequence[Any]:
    return (prepare_weight(plan.ops, plan.scheme, weight, plan.dtype, ["forward", "backward"]),)


def _packed(plan: Plan, weight: Array) -> Sequence[Any]:
    return (prepare_weight(plan.ops, plan.scheme, weight, plan.dtype, ["packed"]),)


def _history(value: Array | None) -> History | None:
    return None if value is None else History(value)


def _perform(
    ops: Any,
    steps: Callable[..., Sequence[Any]],
    subject: Any,
    arguments: tuple[Any, ...],
    rows: tuple[Size, ...],
    counts: Counts = None,
    results_by_row: slice = slice(0),
) -> Sequence[Any]:
    """Return `steps(subject, *arguments)`. The first arguments have `rows`, which may change at each call."""
    if counts is not None and not ops.groups_experts:
        return ops.for_each_expert(
            lambda own: _perform(ops, steps, subject, own, rows), arguments, counts, len(rows), results_by_row
        )
    if not ops.native:
        given = (x[0].fill(x[1], ops) if isinstance(x, tuple) else x for x in arguments)
        return [x if x is None or is_array(x) else bundle(x) for x in steps(subject.on(ops), *given)]
    key = steps, subject, counts is None, ops.runner.key(arguments, len(rows))
    program = ops.programs.get(key)
    if program is None:
        recorder = Tracer(ops, for_experts=counts is not None)
        given = (recorder.argument(x, rows[i] if i < len(rows) else None) for i, x in enumerate(arguments))
        program = recorder.finish(steps(subject.on(recorder), *given))
        if len(ops.programs) >= MAX_PROGRAMS:
            del ops.programs[next(iter(ops.programs))]
        ops.programs[key] = program
    return program.run(ops.runner, arguments, counts)
