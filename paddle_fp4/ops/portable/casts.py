"""The ops amax, evaluate and cast_transpose."""

from __future__ import annotations

import paddle
from paddle import Tensor

from paddle_fp4.ops.portable import numbers, operands, scales
from paddle_fp4.ops.portable.constants import real
from paddle_fp4.ops.portable.source import Values


def amax(source: Values, finite_only: bool = False) -> dict[str, Tensor]:
    sizes = source.values.abs()
    if finite_only:
        sizes = paddle.where(numbers.is_finite(sizes), sizes, real(0))
    # A NaN loses its sign here, so that it wins an integer maximum.
    return {"amax": numbers.to_bits(numbers.largest_magnitude(sizes, None).abs().reshape([1]))}


def evaluate(
    source: Values, values: bool = True, transpose: bool = False, dtype: str | None = None, sums: bool = False
) -> dict[str, Tensor]:
    out = {"column_sums": source.values.sum(0)} if sums else {}
    if values:
        out["out"] = numbers.narrow(source.values.T if transpose else source.values, dtype or source.dtype)
    return out


def cast_transpose(
    source: Values,
    format: str,
    scaling: str = "exact",
    column_factors: Tensor | None = None,
    row_factors: Tensor | None = None,
    amax: Tensor | None = None,
    history: Tensor | None = None,
    margin: int = 0,
    corrects: bool = False,
    straight: bool = False,
    transposed: bool = False,
    sums: bool = False,
    pad: bool = True,
) -> dict[str, Tensor]:
    """Padded copies are operands. With `pad=False` they are codes."""
    out = evaluate(source, values=False, sums=sums)

    def cast(factors: Tensor | None) -> tuple[Tensor, Tensor]:
        values = source.values if factors is None else source.values * factors
        if scaling == "sampled":
            largest = scales.sampled_amax(values)
        else:
            largest, advanced = scales.ranged_amax(values, None, amax, history, margin, corrects)
            largest = largest.flatten()
            out.update(advanced)
        multiplier, scale = scales.group_scale(largest, format, scaling)
        if not pad:
            return numbers.encode(format, scales.scaled(values, multiplier, largest)), scale
        values = values * multiplier
        own_range = amax is None and history is None
        return numbers.round_to(format, values if own_range else numbers.saturate(format, values)), scale

    copies = {"straight": cast(column_factors)} if straight else {}
    if transposed:
        alike = straight and column_factors is None and row_factors is None
        copies["transposed"] = (
            copies["straight"] if alike else cast(None if row_factors is None else row_factors.unsqueeze(1))
        )
    for name, (values, scale) in copies.items():
        values = values.T.contiguous() if name == "transposed" else values
        out |= {name: operands.lay_out(values) if pad else values.astype("uint8"), f"{name}_scale": scale}
    return out
