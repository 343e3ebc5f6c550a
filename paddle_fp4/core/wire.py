"""How partial sums and gradients travel between ranks: as floats, or in the 8-bit wire format.

custom_ops/include/wire_format.h defines that format.
"""

from __future__ import annotations

WIRE_BLOCK = 32  # the values that share a scale


def partial_dtype(dtype: str) -> str:
    """Return the dtype of a partial sum. In float16 a part can overflow where the whole sum does not."""
    return "float32" if dtype == "float16" else dtype


def wire_words(cols: int) -> int:
    """Return the int32 words of an encoded row: its codes, then its scales padded to 16 bytes."""
    blocks = -(-cols // WIRE_BLOCK)
    return blocks * WIRE_BLOCK // 4 + -(-blocks // 8) * 4
