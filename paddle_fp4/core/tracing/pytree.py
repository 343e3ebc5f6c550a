"""Pytrees: nested tuples, lists, dicts and dataclasses, whose leaves are tensors or plain values.

Paddle saves only a flat list of tensors for backward, and a program reads and writes only such a list.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from paddle_fp4.core.protocols import Array, Ops


class Placeholder:
    """Marks where a tensor belongs in a pytree. It has the tensor's shape and dtype if a trace needs them."""

    def __init__(self, shape: Iterable[Any] = (), dtype: str = "") -> None:
        self.shape, self.dtype = list(shape), dtype


class TreeDef:
    """The structure of a pytree, without its tensors. Two are equal only if they are the same object."""

    def __init__(self, skeleton: Any) -> None:
        self.skeleton = skeleton  # the pytree, with a Placeholder for each tensor

    def placeholders(self) -> list[Placeholder]:
        return [leaf for leaf in tree_leaves(self.skeleton) if type(leaf) is Placeholder]

    def unflatten(self, tensors: Iterable[Array], ops: Ops | None = None) -> Any:
        """Put tensors back in. With `ops`, the QuantizedTensors in the tree run their ops on that."""
        remaining = iter(tensors)
        return tree_map(
            lambda leaf: next(remaining) if type(leaf) is Placeholder else leaf, self.skeleton, ops
        )


class FlatTree(NamedTuple):
    """A pytree taken apart. A program that receives one is chosen by its `treedef` alone."""

    treedef: TreeDef
    tensors: tuple[Array, ...]

    def unflatten(self, ops: Ops | None = None) -> Any:
        return self.treedef.unflatten(self.tensors, ops)


def is_tensor(leaf: object) -> bool:
    return hasattr(leaf, "shape") and not hasattr(leaf, "__dataclass_fields__")


def tree_map(function: Callable[[Any], Any], tree: Any, ops: Ops | None = None) -> Any:
    """Copy a pytree with `function` applied to each leaf. With `ops`, each field named `ops` becomes that."""
    cls = type(tree)
    if tree is None or cls in (str, int, float, bool):
        return tree
    if cls is tuple or cls is list:
        return cls([tree_map(function, item, ops) for item in tree])
    if cls is dict:
        return {name: tree_map(function, item, ops) for name, item in tree.items()}
    if "__dataclass_fields__" not in cls.__dict__:
        return function(tree)
    fields = tree_map(function, tree.__dict__, ops)
    if ops is not None and "ops" in fields:
        fields["ops"] = ops
    return cls(**fields)


def tree_leaves(tree: Any) -> list[Any]:
    leaves: list[Any] = []
    tree_map(leaves.append, tree)
    return leaves


def flatten(tree: Any, ops: Ops | None = None) -> FlatTree:
    """Take a pytree apart. With `ops`, the treedef keeps the shapes and dtypes that a trace needs."""
    tensors = []

    def take_out(leaf: Any) -> Any:
        if not is_tensor(leaf):
            return leaf
        tensors.append(leaf)
        return Placeholder(leaf.shape, ops.dtype(leaf)) if ops else Placeholder()

    treedef = TreeDef(tree_map(take_out, tree))
    return FlatTree(treedef, tuple(tensors))


def map_tensors(
    function: Callable[[Any, int | None], Any],
    tree: Any,
    rows_per_token: Mapping[str, int],
    rows: int | None = None,
) -> Any:
    """Copy a traced function's arguments or result, with `function(leaf, rows)` for each tensor and FlatTree.

    These are nested dicts, tuples, named tuples and lists. All else is static, and is left as it is. `rows`
    is the entry of `rows_per_token` for the name under which the leaf lies, or None if it has none.
    custom_ops/python/pytree.cc visits the leaves in the same order.
    """

    def visit(name: str, item: Any) -> Any:
        return map_tensors(function, item, rows_per_token, rows_per_token.get(name, rows))

    if isinstance(tree, FlatTree) or is_tensor(tree):
        return function(tree, rows)
    if isinstance(tree, dict):
        return {name: visit(name, item) for name, item in tree.items()}
    if hasattr(tree, "_fields"):
        return tree._make(map(visit, tree._fields, tree))
    if isinstance(tree, tuple | list):
        return tuple(visit("", item) for item in tree)
    return tree
