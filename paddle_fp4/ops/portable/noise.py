"""Stochastic rounding's random bits, as in include/rounding.h. The 32-bit hash is worked in int64."""

from __future__ import annotations

import paddle
from paddle import Tensor

from paddle_fp4.ops.portable.constants import progression, whole

_WORD = (1 << 32) - 1


def _long(value: int) -> Tensor:
    return whole(value, "int64")


def _scramble(x: Tensor) -> Tensor:
    x = (x ^ (x // _long(1 << 16))) * _long(0x21F0AAAD) & _long(_WORD)
    x = (x ^ (x // _long(1 << 15))) * _long(0x735A2D97) & _long(_WORD)
    return x ^ (x // _long(1 << 15))


def rounding_noise(
    seed: Tensor, salt: int, rows: int, cols: int, first_row: int = 0, first_col: int = 0
) -> Tensor:
    """Return 16 random bits for each element of a piece of a matrix. `first_col` is even."""
    low = seed & _long(_WORD)
    high = (seed - low) // _long(1 << 32) & _long(_WORD)
    key = _scramble(_scramble(_scramble(_long((salt + 1) & _WORD)) ^ low) ^ high)
    row = progression(rows, 1, first_row)
    key = _scramble((_scramble(key ^ (row & _long(_WORD))) + row // _long(1 << 32)) & _long(_WORD))
    pairs = progression((cols + 1) // 2, 1, first_col // 2) * _long(0x61C88647) & _long(_WORD)
    bits = _scramble(key.unsqueeze(2) ^ pairs)
    halves = paddle.concat([bits & _long(0xFFFF), bits // _long(1 << 16)], 2)
    return halves.reshape([rows, -1])[:, :cols]
