"""The 8-bit format in which partial sums and gradients travel; see custom_ops/include/wire_format.h."""

from __future__ import annotations

WIRE_BLOCK = 32  # the values that share a scale


def wire_words(cols: int) -> int:
    """Return the int32 words of an encoded row: its codes, then its scales padded to 16 bytes."""
    blocks = -(-cols // WIRE_BLOCK)
    return blocks * WIRE_BLOCK // 4 + -(-blocks // 8) * 4
