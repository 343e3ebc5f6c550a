"""The ops gemm, dge and sum."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import Tensor

from paddle_fp4.core.operand import DGE_K, DGE_LIMIT, Operand
from paddle_fp4.core.tensor import dtype_name
from paddle_fp4.ops.amp import exact_ops
from paddle_fp4.ops.portable import numbers
from paddle_fp4.ops.portable.constants import real


def _unscaled(values: Tensor, encoding: str | None, transposed: bool, depth: int) -> Tensor:
    values = (
        numbers.decode(encoding, values) if encoding and values.dtype == paddle.uint8 else values.detach()
    )
    return values if transposed or values.shape[1] == depth else values[:, :depth]


def decode_operand(operand: Operand, dtype: Any) -> Tensor:
    """Return the [rows, depth] matrix that an operand stands for, without its summed scales."""
    with exact_ops():
        values = _unscaled(operand.values, operand.encoding, operand.transposed, operand.depth)
        values = values.T if operand.transposed else values
        if operand.scales is not None:
            values = values.astype("float32") * real(operand.alpha) * operand.scales.unsqueeze(1)
        return numbers.narrow(values, dtype).contiguous()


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
    if alpha != 1:
        out = out.astype("float32") * real(alpha)
    if (scales := _outer_product(a_scales, b_scales)) is not None:
        out = out.astype("float32") * scales
    if "dge_weight" in dge_arguments:
        out = out.astype("float32") * _slope(**dge_arguments)
    if addend is not None and addend.dtype == paddle.float32:
        out = out.astype("float32")
    if addend is None or not in_place:
        return {"out": numbers.narrow(_add(out, bias, addend), dtype)}
    paddle.assign(numbers.narrow(_add(out, bias, addend), addend.dtype), addend)
    return {}


def _outer_product(rows: Tensor | None, cols: Tensor | None) -> Tensor | None:
    if rows is None:
        return cols
    rows = rows if rows.shape[0] == 1 else rows.unsqueeze(1)
    return rows if cols is None else rows * cols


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
        scales = dge_scales + (dge_scales <= real(0)).astype("float32")
        scaled = scaled / (scales.unsqueeze(1) if dge_by_row else scales)
    size = scaled.abs()
    inside = paddle.minimum(real(6), size)
    steps = inside / numbers.binade(inside, 1) * real(2)
    distance = paddle.scale(steps - steps.floor(), 2, -1).abs()
    slope = paddle.minimum(real(dge_limit), distance.pow(1 / dge_k - 1) / real(dge_k))
    # Rounding can put a channel's largest weight a hair above 6.
    return slope * (size <= real(6 * (1 + 2.0**-20))).astype("float32")


def dge(dge_weight: Tensor, values: Tensor | None = None, **dge_arguments: Any) -> dict[str, Tensor]:
    slope = _slope(dge_weight, **dge_arguments)
    return {
        "out": numbers.narrow(slope if values is None else values.astype("float32") * slope, dge_weight.dtype)
    }


def ordered_sum(
    parts: Tensor, bias: Tensor | None = None, addend: Tensor | None = None, dtype: str | None = None
) -> dict[str, Tensor]:
    first, *rest = (parts[i] for i in range(parts.shape[0]))
    return {"out": numbers.narrow(_add(first.astype("float32"), *rest, bias, addend), dtype or parts.dtype)}
