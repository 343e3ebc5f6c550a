"""The ops in plain Paddle operations, for NPUs and wherever the custom ops can't run.

Each function takes the inputs and options of the custom op of its name, and gives the same codes and scales.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from paddle import Tensor

from paddle_fp4.core.tensor import dtype_name
from paddle_fp4.ops.portable import arithmetic, casts, expand, experts, quantize, wire
from paddle_fp4.ops.portable.arithmetic import decode_operand
from paddle_fp4.ops.portable.numbers import reinterpret
from paddle_fp4.ops.portable.records import join_records, split_records
from paddle_fp4.ops.portable.source import read_source
from paddle_fp4.paddle_api.amp import exact_ops

__all__ = ["PortableOps", "decode_operand", "join_records", "reinterpret", "split_records"]

_OPS: dict[str, Callable[..., dict[str, Tensor]]] = {
    "amax": casts.amax,
    "cast_transpose": casts.cast_transpose,
    "evaluate": casts.evaluate,
    "balance": casts.balance,
    "quantize": quantize.quantize,
    "expand": expand.expand,
    "gemm": arithmetic.gemm,
    "dge": arithmetic.dge,
    "sum": arithmetic.ordered_sum,
    "wire_encode": wire.wire_encode,
    "wire_sum": wire.wire_sum,
}
_SOURCE_ARGUMENTS = ("x", "saved", "up", "factors", "transform", "signs")


class PortableOps:
    native = groups_experts = False
    for_each_expert = staticmethod(experts.for_each_expert)

    def dtype(self, array: Tensor) -> str:
        return dtype_name(array.dtype)

    def run(self, op: str, inputs: Mapping[str, Tensor | None], **options: object) -> dict[str, Tensor]:
        given: dict[str, Any] = {
            name: value for name, value in {**inputs, **options}.items() if value is not None
        }
        with exact_ops():
            if "x" in given:
                given["source"] = read_source(
                    **{name: given.pop(name) for name in _SOURCE_ARGUMENTS if name in given}
                )
            return {name: tensor.contiguous() for name, tensor in _OPS[op](**given).items()}
