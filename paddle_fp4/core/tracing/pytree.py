"""Takes the arrays out of a nest of tuples, lists, dicts and dataclasses, and puts arrays back in."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from paddle_fp4.core.protocols import Array, Ops


def swap(nest: Any, swap_leaf: Callable[[Any], Any], ops: Ops | None = None) -> Any:
    """Copy a nest with each leaf swapped. A field named `ops` becomes `ops`, if that is given."""
    cls = type(nest)
    if nest is None or cls in (str, int, float, bool):
        return nest
    if cls is tuple or cls is list:
        return cls([swap(item, swap_leaf, ops) for item in nest])
    if cls is dict:
        return {name: swap(item, swap_leaf, ops) for name, item in nest.items()}
    if "__dataclass_fields__" not in cls.__dict__:
        return swap_leaf(nest)
    fields = swap(nest.__dict__, swap_leaf, ops)
    return cls(**(fields | {"ops": ops} if ops and "ops" in fields else fields))


class Placeholder:
    """Where an array was, with its shape and dtype if they matter."""

    def __init__(self, shape: Iterable[Any] = (), dtype: str = "") -> None:
        self.shape, self.dtype = list(shape), dtype


class Form:
    """A nest with holes for its arrays. A bundle is the pair of a form and those arrays."""

    def __init__(self, nest: Any) -> None:
        self.nest = nest

    def fill(self, arrays: Iterable[Array], ops: Ops | None = None) -> Any:
        remaining = iter(arrays)
        return swap(self.nest, lambda leaf: next(remaining) if type(leaf) is Placeholder else leaf, ops)

    def holes(self) -> list[Placeholder]:
        return [leaf for leaf in leaves(self.nest) if type(leaf) is Placeholder]


Bundle = tuple[Form, tuple[Array, ...]]


def leaves(nest: Any) -> list[Any]:
    found: list[Any] = []
    swap(nest, found.append)
    return found


def is_array(leaf: object) -> bool:
    return hasattr(leaf, "shape") and not hasattr(leaf, "__dataclass_fields__")


def bundle(nest: Any, ops: Ops | None = None) -> Bundle:
    """With `ops`, the form knows its arrays' shapes and dtypes, so that a pass can be recorded from it."""
    arrays = []

    def take(leaf: Any) -> Any:
        if not is_array(leaf):
            return leaf
        arrays.append(leaf)
        return Placeholder(leaf.shape, ops.dtype(leaf)) if ops else Placeholder()

    return Form(swap(nest, take)), tuple(arrays)
