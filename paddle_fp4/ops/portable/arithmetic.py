"""The ops gemm, dge and sum."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import Tensor

from paddle_fp4.core.operand import DGE_K, DGE_LIMIT, Operand
from paddle_fp4.core.tensor import dtype_name
from paddle_fp4.ops.amp import exact_ops
from paddle_fp4.ops.portable import numbers
from paddle_fp4.ops.portable.numbers import real


def _unscaled(values: Tensor, encoding: str | None, transposed: bool, depth: int) -> Tensor:
    values = numbers.decode(encoding, values) if encoding else values.detach()
    return values if transposed or values.shape[1] == depth else values[:, :depth]


def decode_operand(operand: Operand, dtype: Any) -> Tensor:
    """Return the [rows, depth] matrix that an operand stands for, without its summed scales."""
    with exact_ops():
        values = _unscaled(operand.values, operand.encoding, operand.transposed, operand.depth)
        values = values.T if operand.transposed else values
        if operand.scales is not None:
            values = values.astype("float32") * real(operand.alpha) * operand.scales.unsqueeze(1)
        return values.astype(dtype).contiguous()


def gemm(
    a: Tensor,
    b: Tensor,
    depth: int,
    dtype: str = "float32",
    alpha: float = 1.0,
    a_encoding: str | None = None,
    b_encoding: str | None = None,
    a_transposed: bool = False,
    b_transposed: bool = False,
    a_rough: bool = False,
    b_rough: bool = False,
    a_scales: Tensor | None = None,
    b_scales: Tensor | None = None,
    bias: Tensor | None = None,
    addend: Tensor | None = None,
    promote: bool = False,
    spare_processors: int = 0,
    in_place: bool = False,
    **dge_arguments: Any,
) -> dict[str, Tensor]:
    # bf16 holds every FP8 value. Paddle's CPU multiplies only in float32.
    dtypes = {
        "bfloat16" if encoding else dtype_name(x.dtype) for x, encoding in ((a, a_encoding), (b, b_encoding))
    }
    working = dtypes.pop() if len(dtypes) == 1 and not a.place.is_cpu_place() else "float32"
    left = _unscaled(a, a_encoding, a_transposed, depth).astype(working)
    right = _unscaled(b, b_encoding, b_transposed, depth).astype(working)
    out = paddle.matmul(left, right, a_transposed, not b_transposed)
    if a_scales is not None or b_scales is not None or alpha != 1:
        rows = real(1) if a_scales is None else a_scales.unsqueeze(1)
        out = out.astype("float32") * real(alpha) * (rows if b_scales is None else rows * b_scales)
    if "dge_weight" in dge_arguments:
        out = out.astype("float32") * _slope(**dge_arguments)
    if addend is None or not in_place:
        return {"out": _add(out, bias, addend).astype(dtype)}
    paddle.assign(_add(out.astype("float32"), bias, addend).astype(addend.dtype), addend)
    return {}


def _add(total: Tensor, *terms: Tensor | None) -> Tensor:
    for term in terms:
        if term is not None:
            total = total + term.astype(total.dtype)
    return total


def _slope(
    dge_weight: Tensor,
    dge_scales: Tensor | None = None,
    dge_by_row: bool = False,
    dge_k: float = DGE_K,
    dge_limit: float = DGE_LIMIT,
) -> Tensor:
    scaled = dge_weight.astype("float32")
    if dge_scales is not None:
        scales = paddle.where(dge_scales <= real(0), real(1), dge_scales)
        scaled = scaled / (scales.unsqueeze(1) if dge_by_row else scales)
    size = scaled.abs()
    inside = paddle.where(size < real(6), size, real(6))
    steps = inside * paddle.where(
        inside < real(2), real(2), paddle.where(inside < real(4), real(1), real(0.5))
    )
    distance = (2 * (steps - steps.floor()) - 1).abs()
    slope = paddle.minimum(distance.pow(1 / dge_k - 1) / dge_k, real(dge_limit))
    # Rounding can put a channel's largest weight a hair above 6.
    return paddle.where(size <= real(6 * (1 + 2.0**-20)), slope, paddle.where(size.isnan(), size, real(0)))


def dge(dge_weight: Tensor, values: Tensor | None = None, **dge_arguments: Any) -> dict[str, Tensor]:
    slope = _slope(dge_weight, **dge_arguments)
    return {"out": (slope if values is None else values.astype("float32") * slope).astype(dge_weight.dtype)}


def ordered_sum(
    parts: Tensor, bias: Tensor | None = None, addend: Tensor | None = None, dtype: str | None = None
) -> dict[str, Tensor]:
    first, *rest = parts.astype("float32").unbind(0)
    return {"out": _add(first, *rest, bias, addend).astype(dtype or parts.dtype)}
