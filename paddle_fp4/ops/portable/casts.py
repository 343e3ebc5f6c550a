"""The ops amax, evaluate and cast_transpose."""

from __future__ import annotations

import paddle
from paddle import Tensor

from paddle_fp4.core.operand import ALIGNMENT
from paddle_fp4.ops.portable import numbers, scales
from paddle_fp4.ops.portable.source import Values


def amax(source: Values, finite_only: bool = False) -> dict[str, Tensor]:
    values = source.values.flatten().unsqueeze(0)
    if finite_only:
        values = paddle.where(values.isfinite(), values, numbers.real(0))
    return {"amax": numbers.to_bits(numbers.largest_magnitude(values, 1))}


def evaluate(
    source: Values, values: bool = True, transpose: bool = False, dtype: str | None = None, sums: bool = False
) -> dict[str, Tensor]:
    out = {"column_sums": source.values.sum(0)} if sums else {}
    if values:
        out["out"] = (source.values.T if transpose else source.values).astype(dtype or source.dtype)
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
    out = evaluate(source, values=False, sums=sums)
    for name, wanted, factors in (
        ("straight", straight, column_factors),
        ("transposed", transposed, row_factors),
    ):
        if not wanted:
            continue
        values = source.values if name == "straight" else source.values.T.contiguous()
        values = values if factors is None else values * factors
        largest, advanced = scales.ranged_amax(values, amax, history, margin, corrects)
        if scaling == "sampled":
            multiplier, scale = scales.sampled_scale(values, largest, format, int(name == "transposed"))
        else:
            multiplier, scale = scales.group_scale(largest, format, scaling)
        codes = numbers.encode(format, scales.scaled(values, multiplier))
        out |= {
            name: numbers.pad(codes, ALIGNMENT if pad else 1).astype("uint8"),
            f"{name}_scale": scale,
            **advanced,
        }
    return out
