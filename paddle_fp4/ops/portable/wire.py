"""The ops of the 8-bit wire format, as in include/wire_format.h."""

from __future__ import annotations

import paddle
from paddle import Tensor

from paddle_fp4.core.wire import WIRE_BLOCK, wire_words
from paddle_fp4.ops.portable import numbers
from paddle_fp4.ops.portable.constants import f32, i32
from paddle_fp4.ops.portable.numbers import reinterpret
from paddle_fp4.ops.portable.pieces import Span, columns_of, concat_pieces, rows_of, spans
from paddle_fp4.ops.portable.source import butterflies

_BF16_STEP = 1 << 16  # in the bits of a float32
_BF16_SMALLEST_NORMAL = 0x80
_BF16_NAN = 0x7FC0
_ROUNDER = 1.5 * 2.0**23  # adding it rounds to a whole number, with ties to even


def wire_encode(values: Tensor) -> dict[str, Tensor]:
    rows, cols = values.shape
    if rows * cols == 0:
        return {"out": paddle.empty([rows, wire_words(cols)], "int32")}

    def piece(span: Span) -> Tensor:
        padded = numbers.pad(rows_of(values.detach(), span).astype("float32"), WIRE_BLOCK)
        return _encode(butterflies(padded * f32(1 / 16)))

    return {"out": concat_pieces(piece, spans(rows, cols))}


def wire_sum(
    parts: Tensor,
    cols: int,
    bias: Tensor | None = None,
    addend: Tensor | None = None,
    dtype: str = "float32",
    saturate: bool = False,
    encode: bool = False,
) -> dict[str, Tensor]:
    count, rows, words = parts.shape
    if rows * cols == 0:
        return {"out": paddle.empty([rows, words], "int32") if encode else paddle.empty([rows, cols], dtype)}

    def piece(span: Span) -> Tensor:
        total = _decode(rows_of(parts[0], span), cols)
        for rank in range(1, count):
            total = total + _decode(rows_of(parts[rank], span), cols)
        if encode:
            return _encode(total)
        total = columns_of(butterflies(total), range(cols))
        if bias is not None:
            total = total + bias.astype("float32")
        if addend is not None:
            total = total + rows_of(addend, span).astype("float32")
        if saturate:
            total = numbers.clamp(total, f32(-numbers.LARGEST[dtype]), f32(numbers.LARGEST[dtype]))
        return numbers.narrow(total, dtype)

    return {"out": concat_pieces(piece, spans(rows, cols))}


def _encode(transformed: Tensor) -> Tensor:
    """Return the int32 rows for float32 rows of whole blocks."""
    rows = transformed.shape[0]
    blocks = transformed.reshape([-1, WIRE_BLOCK])
    amax = numbers.largest_magnitude(blocks, 1, keepdim=True)
    finite = numbers.is_finite(amax)
    wanted = numbers.to_bits(paddle.where(finite, amax, f32(0)) * f32(1 / 127))
    scale_bits = paddle.maximum((wanted + i32(_BF16_STEP - 1)) // i32(_BF16_STEP), i32(_BF16_SMALLEST_NORMAL))
    multiplier = f32(1) / numbers.from_bits(scale_bits * i32(_BF16_STEP))
    rounded = paddle.where(finite, blocks, f32(0)) * multiplier + f32(_ROUNDER)
    codes = (numbers.to_bits(rounded) & i32(0xFF)).reshape([rows, -1]).astype("uint8")
    scale_bits = paddle.where(finite, scale_bits, i32(_BF16_NAN)).reshape([rows, -1])
    scales = numbers.pad(scale_bits, 8).astype("int16")
    return paddle.concat([reinterpret(codes, "int32"), reinterpret(scales, "int32")], 1)


def _decode(words: Tensor, cols: int) -> Tensor:
    """The reverse of `_encode`. An NPU can slice no integers narrower than 32 bits."""
    blocks = -(-cols // WIRE_BLOCK)
    code_words = blocks * WIRE_BLOCK // 4
    unsigned = reinterpret(columns_of(words, range(code_words)), "uint8").astype("int32")
    codes = ((unsigned ^ i32(128)) - i32(128)).astype("float32")
    scale_bits = reinterpret(columns_of(words, range(code_words, words.shape[1])), "int16").astype("int32")
    scales = numbers.from_bits(columns_of(scale_bits, range(blocks)) * i32(_BF16_STEP))
    return (codes.reshape([-1, WIRE_BLOCK]) * scales.reshape([-1, 1])).reshape(codes.shape)
