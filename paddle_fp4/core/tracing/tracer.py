"""Runs a function's Python once on stand-ins for its tensors, and writes its op calls into a program."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from enum import IntEnum
from functools import partial
from typing import Any

from paddle_fp4.core.library import native
from paddle_fp4.core.protocols import Array, Ops
from paddle_fp4.core.tracing.pytree import (
    FlatTree,
    Placeholder,
    TreeDef,
    flatten,
    is_tensor,
    map_tensors,
    tree_leaves,
    tree_map,
)


class SymbolicSize:
    """A length that depends on the number of tokens, held as its values for two sample numbers of tokens.

    Traced code can pass it on but can't branch on it, so a program is right for any number of tokens.
    """

    def __init__(self, *samples: int) -> None:
        self.samples = samples

    def __mul__(self, factor: int) -> SymbolicSize:
        return SymbolicSize(*(sample * factor for sample in self.samples))

    def __floordiv__(self, divisor: int) -> SymbolicSize:
        return SymbolicSize(*(sample // divisor for sample in self.samples))

    def __neg__(self) -> SymbolicSize:
        return self * -1

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, SymbolicSize):
            raise TypeError("Traced code may not depend on the number of tokens. Wrap it in at_replay.")
        return self.samples == other.samples

    def __bool__(self) -> bool:
        return self != 0


# Lengths that agree in both samples count as equal. These two numbers differ from all their padded forms.
TOKENS = SymbolicSize(1009, 2019)


class ExpertLayout(IntEnum):
    """How one tensor holds all the experts' parts; see the enum of this name in python/experts.h."""

    ROWS = 0
    STACKED = 1
    FLAT = 2


class TracedTensor(Placeholder):
    """Stands for a slot of the program: a tensor, or another value that one callback hands to a later one."""

    def __init__(self, slot: int, shape: Sequence[Any], dtype: str) -> None:
        super().__init__(shape, dtype)
        self.slot = slot

    @property
    def expert_layout(self) -> ExpertLayout:
        symbolic_axes = [axis for axis, length in enumerate(self.shape) if isinstance(length, SymbolicSize)]
        if not symbolic_axes:
            return ExpertLayout.STACKED
        return ExpertLayout.ROWS if symbolic_axes == [0] and self.shape[0] == TOKENS else ExpertLayout.FLAT


class Tracer:
    """`Ops` that add each call to a program, which will run on the ops `target`.

    With `for_experts`, the trace is of one expert, and the program will run for each.
    """

    native = True

    def __init__(self, target: Any, for_experts: bool = False) -> None:
        self.target = target
        self._for_experts = for_experts
        self._program = native().Program()
        self._tensors: list[TracedTensor] = []

    @property
    def multiplies(self) -> tuple[bool, ...]:
        return self.target.multiplies

    def dtype(self, array: TracedTensor) -> str:
        return array.dtype

    def argument(self, value: Array | FlatTree, rows_per_token: int | None = None) -> Any:
        """Return the stand-in for the program's next argument. That of a FlatTree is the whole pytree."""
        if isinstance(value, FlatTree):
            return self._new_tree(value.treedef)
        shape = list(value.shape)
        if rows_per_token is not None:
            shape[0] = TOKENS * rows_per_token
        elif self._for_experts:
            del shape[0]
        return self._new_tensor(shape, self.target.dtype(value))

    def run(self, op: str, inputs: Mapping[str, TracedTensor | None], **options: object) -> dict[str, Any]:
        tensors = {name: tensor for name, tensor in inputs.items() if tensor is not None}
        placeholders = _infer_outputs(op, tensors, options)
        if not self._for_experts and self.target.delegates(op, tensors, options):
            return self.callback(partial(_run_directly, self.target, op), tensors, options, like=placeholders)
        sizes = {
            name: self._find_axis(value, tensors)
            for name, value in options.items()
            if isinstance(value, SymbolicSize)
        }
        constants = {name: value for name, value in options.items() if name not in sizes}
        outputs = self._new_tree(TreeDef(placeholders))
        self._program.add_op(op, _slots(tensors), constants, sizes, _slots(outputs))
        return outputs

    def callback(self, function: Callable[..., Any], *arguments: Any, like: Any = None) -> Any:
        """Add a call of Python to the program. See `at_replay`."""
        slots: list[int] = []
        axes: list[int | None] = []  # None passes the slot's value, and a number the length of that axis

        def take_out(leaf: Any) -> Any:
            if isinstance(leaf, TracedTensor):
                slot, axis = leaf.slot, None
            elif isinstance(leaf, SymbolicSize):
                slot, axis = self._find_axis(leaf, arguments)
            else:
                return leaf
            slots.append(slot)
            axes.append(axis)
            return Placeholder()

        treedef, target = TreeDef(tree_map(take_out, arguments)), self.target
        is_opaque = like is None

        def replay(*values: Any) -> Sequence[Any]:
            leaves = (x if axis is None else x.shape[axis] for x, axis in zip(values, axes, strict=True))
            result = function(*treedef.unflatten(leaves, target))
            return [result] if is_opaque else [leaf for leaf in tree_leaves(result) if is_tensor(leaf)]

        first_output = len(self._tensors)
        result = self._new_tree(flatten(Placeholder() if is_opaque else like, self).treedef)
        self._program.add_callback(replay, slots, list(range(first_output, len(self._tensors))))
        return result

    def finish(self, result: Any) -> Any:
        """Return the program. Each run gives a copy of `result`, with real tensors for the traced ones."""

        def slots_of(leaf: TracedTensor | FlatTree, _: int | None) -> Any:
            if isinstance(leaf, FlatTree):
                return FlatTree(leaf.treedef, tuple(tensor.slot for tensor in leaf.tensors))
            return leaf.slot

        # The result's treedefs refer to this tracer, and Python can't collect a cycle through native code.
        program, self._program = self._program, None
        program.finish([tensor.expert_layout for tensor in self._tensors], map_tensors(slots_of, result, {}))
        return program

    def _new_tensor(self, shape: Sequence[Any], dtype: str) -> TracedTensor:
        tensor = TracedTensor(len(self._tensors), shape, dtype)
        self._tensors.append(tensor)
        return tensor

    def _new_tree(self, treedef: TreeDef) -> Any:
        return treedef.unflatten([self._new_tensor(x.shape, x.dtype) for x in treedef.placeholders()], self)

    def _find_axis(self, size: SymbolicSize, inputs: Any) -> tuple[int, int]:
        """Return the slot and the axis from which a replay can read this length.

        The call's `inputs` are tried first, and then the program's arguments, since those are alive anyway.
        """
        own_tensors = [leaf for leaf in tree_leaves(inputs) if isinstance(leaf, TracedTensor)]
        for tensor in own_tensors + self._tensors:
            for axis, length in enumerate(tensor.shape):
                if isinstance(length, SymbolicSize) and length == size:
                    return tensor.slot, axis
        raise ValueError(f"No traced tensor has an axis whose two sample lengths are {size.samples}.")


def _infer_outputs(
    op: str, inputs: Mapping[str, TracedTensor], options: Mapping[str, object]
) -> dict[str, Placeholder]:
    """Infer the op's outputs for both sample numbers of tokens. A length that differs is symbolic."""

    def infer(sample: int) -> dict[str, tuple[list[int], str]]:
        def concrete(value: Any) -> Any:
            return value.samples[sample] if isinstance(value, SymbolicSize) else value

        shapes = {name: (list(map(concrete, x.shape)), x.dtype) for name, x in inputs.items()}
        return native().infer(op, shapes, {name: concrete(value) for name, value in options.items()})

    first, second = infer(0), infer(1)
    outputs = {}
    for name, (shape, dtype) in first.items():
        other_shape, _ = second[name]
        lengths = [a if a == b else SymbolicSize(a, b) for a, b in zip(shape, other_shape, strict=True)]
        outputs[name] = Placeholder(lengths, dtype)
    return outputs


def _slots(tensors: Mapping[str, TracedTensor]) -> dict[str, int]:
    return {name: tensor.slot for name, tensor in tensors.items()}


def _run_directly(ops: Ops, op: str, inputs: Mapping[str, Array], options: Mapping[str, object]) -> Any:
    return ops.run(op, inputs, **options)


def at_replay(ops: Ops, function: Callable[..., Any], *arguments: Any, like: Any = None) -> Any:
    """Call a function that needs real tensors, such as a collective: now, or under a Tracer at each replay.

    `like` is its result, with a Placeholder for each tensor. Without it, the result can only be passed to
    another such call.
    """
    if isinstance(ops, Tracer):
        return ops.callback(function, *arguments, like=like)
    return function(*arguments)
