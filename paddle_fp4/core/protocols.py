"""What the core asks of a framework: tensors, and a way to run ops on them."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any, Protocol

# A framework's tensor. The steps use its `shape` and nothing else, so that they can be traced.
Array = Any

ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "uint8": 1, "int16": 2, "int32": 4, "int64": 8}
FLOAT_DTYPES = ("float32", "bfloat16", "float16")


class Ops(Hashable, Protocol):
    """Runs the ops that custom_ops/ops defines. An input or option that is None is not given."""

    native: bool  # has native kernels, so that steps are traced and replayed; see `library.NativeRunner`

    def run(self, op: str, inputs: Mapping[str, Array | None], **options: object) -> dict[str, Array]:
        """Return the outputs that the op produced, by name."""

    def dtype(self, array: Array) -> str:
        """Return the name of a tensor's dtype, as in ITEM_BYTES."""
