"""Runs a pass's steps once on stand-ins for arrays, and writes down a program that native code replays."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from paddle_fp4.core.library import native
from paddle_fp4.core.protocols import Array, Ops
from paddle_fp4.core.tracing.pytree import Bundle, Form, Placeholder, bundle, is_array, leaves, swap


class Size:
    """A length that depends on the number of tokens: what it is for each of two trial numbers.

    Steps can pass it on but can't branch on it, so a program is right for any number of tokens.
    """

    def __init__(self, *trials: int) -> None:
        self.trials = trials

    def __mul__(self, factor: int) -> Size:
        return Size(*(trial * factor for trial in self.trials))

    def __floordiv__(self, divisor: int) -> Size:
        return Size(*(trial // divisor for trial in self.trials))

    def __neg__(self) -> Size:
        return self * -1

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Size):
            raise TypeError("A recorded step may not depend on the number of tokens.")
        return self.trials == other.trials

    def __bool__(self) -> bool:
        return self != 0


# Lengths that agree in both trials are taken to be the same. These two stay apart from their paddings.
TOKENS = Size(1009, 2019)


class TracedTensor(Placeholder):
    """An array of the program, or another value that one call hands to a later one."""

    def __init__(self, slot: int, shape: Sequence[Any], dtype: str) -> None:
        super().__init__(shape, dtype)
        self.slot = slot

    @property
    def parts(self) -> int:
        """How one array holds several experts' copies of it; see `Parts` in python/experts.h."""
        varying = [axis for axis, length in enumerate(self.shape) if isinstance(length, Size)]
        return 1 if not varying else 0 if varying == [0] and self.shape[0] == TOKENS else 2


def _in_trial(value: Any, trial: int) -> Any:
    return value.trials[trial] if isinstance(value, Size) else value


class Tracer:
    """`Ops` that add to a program. It will run with `target`, and if `for_experts` once for each of those."""

    native = True

    def __init__(self, target: Any, for_experts: bool = False) -> None:
        self.target, self._for_experts, self._program = target, for_experts, native().Program()
        self._buffers: list[TracedTensor] = []

    def dtype(self, array: TracedTensor) -> str:
        return array.dtype

    def argument(self, value: Array | Bundle | None, rows: Size | None = None) -> Any:
        """Return what stands for the program's next argument."""
        if value is None:
            return None
        if isinstance(value, tuple):
            return self._fill(value[0])
        first = [rows] if rows is not None else [] if self._for_experts else [value.shape[0]]
        return self._new([*first, *value.shape[1:]], self.target.dtype(value))

    def run(self, op: str, inputs: Mapping[str, TracedTensor | None], **options: object) -> dict[str, Any]:
        given = {name: buffer for name, buffer in inputs.items() if buffer is not None}
        first, second = (
            native().infer(
                op,
                {name: ([_in_trial(n, trial) for n in x.shape], x.dtype) for name, x in given.items()},
                {name: _in_trial(value, trial) for name, value in options.items()},
            )
            for trial in (0, 1)
        )
        holes = {
            name: Placeholder(
                [a if a == b else Size(a, b) for a, b in zip(shape, second[name][0], strict=True)], dtype
            )
            for name, (shape, dtype) in first.items()
        }
        if not self._for_experts and self.target.delegates(op, given, options):
            return self.call(partial(_run_directly, self.target, op), given, options, like=holes)
        sizes = {name: self._locate(size, given) for name, size in options.items() if isinstance(size, Size)}
        outputs = self._fill(Form(holes))
        constants = {name: value for name, value in options.items() if name not in sizes}
        self._program.add_op(op, _slots(given), constants, sizes, _slots(outputs))
        return outputs

    def call(self, function: Callable[..., Any], *arguments: Any, like: Any = None) -> Any:
        """See `at_replay`."""
        slots: list[int] = []
        axes: list[int | None] = []

        def take(leaf: Any) -> Any:
            if not isinstance(leaf, TracedTensor | Size):
                return leaf
            slot, axis = (
                (leaf.slot, None) if isinstance(leaf, TracedTensor) else self._locate(leaf, arguments)
            )
            slots.append(slot)
            axes.append(axis)
            return Placeholder()

        form, target, opaque = Form(swap(arguments, take)), self.target, like is None

        def replay(*values: Any) -> Sequence[Any]:
            given = (x if axis is None else x.shape[axis] for x, axis in zip(values, axes, strict=True))
            result = function(*form.fill(given, target))
            return [result] if opaque else [leaf for leaf in leaves(result) if is_array(leaf)]

        count = len(self._buffers)
        result = self._fill(bundle(Placeholder() if opaque else like, self)[0])
        self._program.add_call(replay, slots, list(range(count, len(self._buffers))))
        return result

    def finish(self, results: Sequence[Any]) -> Any:
        """Return the program. Of its results, those that are nests come as bundles."""

        def numbered(result: Any) -> Any:
            if result is None or isinstance(result, TracedTensor):
                return result and result.slot
            form, buffers = bundle(result, self)
            return form, tuple(buffer.slot for buffer in buffers)

        # The program's forms lead back here, and the collector can't see a cycle through native code.
        program, self._program = self._program, None
        program.finish([buffer.parts for buffer in self._buffers], tuple(map(numbered, results)))
        return program

    def _new(self, shape: Sequence[Any], dtype: str) -> TracedTensor:
        self._buffers.append(TracedTensor(len(self._buffers), shape, dtype))
        return self._buffers[-1]

    def _fill(self, form: Form) -> Any:
        return form.fill([self._new(hole.shape, hole.dtype) for hole in form.holes()], self)

    def _locate(self, size: Size, used: Any) -> tuple[int, int]:
        """Return a slot and an axis of this length. The arguments and the `used` arrays are alive anyway."""
        for buffer in (*(leaf for leaf in leaves(used) if isinstance(leaf, TracedTensor)), *self._buffers):
            for axis, length in enumerate(buffer.shape):
                if isinstance(length, Size) and length == size:
                    return buffer.slot, axis
        raise ValueError(f"No array of the pass has an axis of {size.trials} in the two trials.")


def _slots(buffers: Mapping[str, TracedTensor]) -> dict[str, int]:
    return {name: buffer.slot for name, buffer in buffers.items()}


def _run_directly(ops: Ops, op: str, inputs: Mapping[str, Array], options: Mapping[str, object]) -> Any:
    return ops.run(op, inputs, **options)


def at_replay(ops: Ops, function: Callable[..., Any], *arguments: Any, like: Any = None) -> Any:
    """Call a function that needs real arrays, such as a collective: now, or at each replay of a recording.

    `like` is its result with holes for the arrays. Without it, the result can only be passed to another call.
    """
    return ops.call(function, *arguments, like=like) if isinstance(ops, Tracer) else function(*arguments)
