"""The ops gemm, dge and sum."""

from __future__ import annotations

from functools import reduce
from typing import Any, NamedTuple

import paddle
from paddle import Tensor

from paddle_fp4.core.operand import DGE_K, DGE_LIMIT, Operand
from paddle_fp4.core.tensor import dtype_name
from paddle_fp4.ops.portable import numbers
from paddle_fp4.ops.portable.constants import f32
from paddle_fp4.ops.portable.pieces import Span, columns_of, concat_pieces, rows_of, spans
from paddle_fp4.paddle_api.amp import exact_ops
from paddle_fp4.paddle_api.tensors import copy_into


class _GemmOperand(NamedTuple):
    """One operand of a product, without its scales."""

    values: Tensor
    encoding: str | None
    transposed: bool
    depth: int

    @property
    def rows(self) -> int:
        return int(self.values.shape[1 if self.transposed else 0])

    def piece(self, span: Span, dtype: str) -> Tensor:
        """Return some of the operand's rows, which are columns if it is transposed."""
        x = (columns_of if self.transposed else rows_of)(self.values.detach(), span)
        if self.encoding and x.dtype == paddle.uint8:
            x = numbers.decode(self.encoding, x)
        if not self.transposed and x.shape[1] != self.depth:  # its rows are padded
            x = x[:, : self.depth]
        return x.astype(dtype)


def _by_row(factors: Tensor | None, span: Span) -> Tensor | None:
    """Return a column of these rows' factors, or the one factor of all rows."""
    return factors if factors is None or factors.shape[0] == 1 else rows_of(factors, span).unsqueeze(1)


def decode_operand(operand: Operand, dtype: Any) -> Tensor:
    """Return the [rows, depth] matrix that an operand stands for, without its summed scales."""
    matrix = _GemmOperand(operand.values, operand.encoding, operand.transposed, operand.depth)
    plain = operand.scales is None and operand.encoding is None

    def piece(span: Span) -> Tensor:
        values = matrix.piece(span, matrix.values.dtype if plain else "float32")
        values = values.T if matrix.transposed else values
        if operand.scales is not None:
            values = values * f32(operand.alpha) * _by_row(operand.scales, span)
        return numbers.narrow(values, dtype).contiguous()

    with exact_ops():
        return concat_pieces(piece, [None] if plain else spans(matrix.rows, matrix.depth))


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
    a_allows_rounding: bool = False,
    b_allows_rounding: bool = False,
    a_scales: Tensor | None = None,
    b_scales: Tensor | None = None,
    bias: Tensor | None = None,
    addend: Tensor | None = None,
    promote: bool = False,
    spare_processors: int = 0,
    in_place: bool = False,
    **dge_arguments: Any,
) -> dict[str, Tensor]:
    """Return `a @ b.T`, scaled, times DGE's factor, plus `bias` and `addend`. Or add it into `addend`."""
    left = _GemmOperand(a, a_encoding, a_transposed, depth)
    right = _GemmOperand(b, b_encoding, b_transposed, depth)
    target = addend if in_place else None
    dtype = dtype if target is None else dtype_name(target.dtype)
    quantized = a_encoding or b_encoding or a_scales is not None or b_scales is not None
    matmul_dtype = _matmul_dtype(left, right, dtype, bool(quantized))
    # One rank's part of a sum may exceed float16's range. A weight's gradient (`promote`) is no such part.
    if matmul_dtype == "float16" and dtype == "float32" and not promote:
        matmul_dtype = "float32"
    plain = not quantized and alpha == 1 and "dge_weight" not in dge_arguments
    if plain and dtype_name(a.dtype) == dtype_name(b.dtype) == matmul_dtype:
        return _stock_product(left, right, dtype, bias, addend, in_place)
    # Where `b` has to be copied for the matmul, that too is done in pieces.
    copies_b = dtype_name(b.dtype) != matmul_dtype or not (b_transposed or b.shape[1] == depth)
    columns = spans(right.rows, depth, 2) if copies_b else [None]
    whole_right = right.piece(None, matmul_dtype) if len(columns) == 1 else None

    def product(span: Span) -> Tensor:
        left_rows = left.piece(span, matmul_dtype)
        others = (right.piece(part, matmul_dtype) if whole_right is None else whole_right for part in columns)
        parts = [paddle.matmul(left_rows, other, a_transposed, not b_transposed) for other in others]
        return (parts[0] if len(parts) == 1 else paddle.concat(parts, 1)).astype("float32")

    def piece(span: Span) -> Tensor:
        out = product(span) if alpha == 1 else product(span) * f32(alpha)
        if (scales := _outer_product(_by_row(a_scales, span), b_scales)) is not None:
            out = out * scales
        if "dge_weight" in dge_arguments:
            out = out * _dge_factor(span, **dge_arguments)
        return numbers.narrow(_add(out, bias, None if addend is None else rows_of(addend, span)), dtype)

    # DGE has several temporaries. Without it the pieces may be larger, which makes the matmul faster.
    parts = spans(left.rows, max(right.rows, depth), 1 if "dge_weight" in dge_arguments else 2)
    if target is None:
        return {"out": concat_pieces(piece, parts)}
    for span in parts:
        copy_into(rows_of(target, span), piece(span), False)
    return {}


def _matmul_dtype(left: _GemmOperand, right: _GemmOperand, result: str, quantized: bool) -> str:
    """Paddle's matmul rounds to the dtype of its inputs, so a result with more bits needs float32.

    bf16 holds every FP8 value. Paddle's CPU multiplies only in float32.
    """
    dtypes = {"bfloat16" if matrix.encoding else dtype_name(matrix.values.dtype) for matrix in (left, right)}
    if len(dtypes) > 1 or left.values.place.is_cpu_place() or (quantized and result != "bfloat16"):
        return "float32"
    return dtypes.pop()


def _stock_product(
    left: _GemmOperand,
    right: _GemmOperand,
    dtype: str,
    bias: Tensor | None,
    addend: Tensor | None,
    in_place: bool,
) -> dict[str, Tensor]:
    """Unquantized operands take the ops that Paddle's own linear, and fleet's `main_grad`, would run."""
    a, b = (matrix.piece(None, matrix.values.dtype) for matrix in (left, right))
    out = paddle.matmul(a, b, left.transposed, not right.transposed)
    if addend is not None and in_place:
        out = _add(out, bias)
        addend.add_(out if addend.dtype == paddle.float32 else out.astype(addend.dtype))
        return {}
    if addend is not None and addend.dtype == paddle.float32:
        out = out.astype("float32")
    return {"out": numbers.narrow(_add(out, bias, addend), dtype)}


def _outer_product(rows: Tensor | None, cols: Tensor | None) -> Tensor | None:
    if rows is None:
        return cols
    return rows if cols is None else rows * cols


def _add(total: Tensor, *terms: Tensor | None) -> Tensor:
    for term in terms:
        if term is not None:
            total = total + term.astype(total.dtype)
    return total


def _dge_factor(
    span: Span,
    dge_weight: Tensor,
    dge_scales: Tensor | None = None,
    dge_by_row: bool = False,
    dge_k: float = DGE_K,
    dge_limit: float = DGE_LIMIT,
) -> Tensor:
    scaled = rows_of(dge_weight, span).astype("float32")
    if dge_scales is not None:
        scales = dge_scales + (dge_scales <= f32(0)).astype("float32")
        scaled = scaled / (_by_row(scales, span) if dge_by_row else scales)
    magnitude = scaled.abs()
    inside = paddle.minimum(f32(6), magnitude)
    steps = inside / numbers.binade(inside, 1) * f32(2)
    distance = paddle.scale(steps - steps.floor(), 2, -1).abs()
    factor = paddle.minimum(f32(dge_limit), distance.pow(1 / dge_k - 1) / f32(dge_k))
    # Rounding can put a channel's largest weight slightly above 6.
    return factor * (magnitude <= f32(6 * (1 + 2.0**-20))).astype("float32")


def dge(dge_weight: Tensor, values: Tensor | None = None, **dge_arguments: Any) -> dict[str, Tensor]:
    def piece(span: Span) -> Tensor:
        factor = _dge_factor(span, dge_weight, **dge_arguments)
        factor = factor if values is None else rows_of(values, span).astype("float32") * factor
        return numbers.narrow(factor, dge_weight.dtype)

    return {"out": concat_pieces(piece, spans(*dge_weight.shape))}


def ordered_sum(
    parts: Tensor, bias: Tensor | None = None, addend: Tensor | None = None, dtype: str | None = None
) -> dict[str, Tensor]:
    """Add up `parts` along axis 0, in float32 and in order, so that every rank gets the same bits."""

    def piece(span: Span) -> Tensor:
        terms = (
            parts[i] if span is None else parts[i, span.start : span.stop] for i in range(parts.shape[0])
        )
        total = reduce(_add, terms, next(terms).astype("float32"))
        total = _add(total, bias, None if addend is None else rows_of(addend, span))
        return numbers.narrow(total, dtype or parts.dtype)

    return {"out": concat_pieces(piece, spans(*parts.shape[1:]))}
