"""Count the bytes that a linear's kernels read and write in one bf16 step, from their shapes alone.

Usage: python -m benchmarks.traffic. Each array counts once for each kernel that takes or gives it.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from benchmarks.shapes import SHAPES
from benchmarks.tables import print_table
from paddle_fp4.core import linear
from paddle_fp4.core.layer import BackwardArgs, ForwardArgs, LayerConfig
from paddle_fp4.core.library import native
from paddle_fp4.core.protocols import ITEM_BYTES
from paddle_fp4.core.recipe import Recipe
from paddle_fp4.core.tracing.pytree import Placeholder


class CountingOps:
    """Ops that work out shapes and run nothing."""

    native = True
    bytes = 0

    def dtype(self, array: Placeholder) -> str:
        return array.dtype

    def run(self, op: str, inputs: Mapping[str, Any], **options: object) -> dict[str, Placeholder]:
        given = {name: (x.shape, x.dtype) for name, x in inputs.items() if x is not None}
        made = native().infer(op, given, options)
        self.bytes += sum(
            math.prod(shape) * ITEM_BYTES[dtype] for shape, dtype in [*given.values(), *made.values()]
        )
        return {name: Placeholder(*described) for name, described in made.items()}


def step_bytes(tokens: int, width: int, out: int) -> int:
    ops, config = CountingOps(), LayerConfig(Recipe.preset("fp4"))
    x, weight = Placeholder([tokens, width], "bfloat16"), Placeholder([width, out], "bfloat16")
    (y,), saved, _ = linear.forward(ops, x, [ForwardArgs(config, weight)], "bfloat16")
    linear.backward(ops, saved, [BackwardArgs(config, y)])
    return ops.bytes


if __name__ == "__main__":
    rows = ([", ".join(map(str, shape)), f"{step_bytes(*shape) / 1e6:.0f}"] for shape in SHAPES)
    print_table("Memory traffic of a linear's step", ["tokens, in, out", "MB under `fp4`"], rows)
