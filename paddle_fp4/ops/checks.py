"""Checks of the tensors that users pass."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NoReturn

import paddle

from paddle_fp4.core.protocols import FLOAT_DTYPES
from paddle_fp4.core.tensor import Matrix, QuantizedTensor, dtype_name


def refuse_static_graph() -> NoReturn:
    raise NotImplementedError(
        "paddle_fp4 runs in dynamic mode only, not in a whole static graph as jit.save makes. For one, "
        "load the weights into the unconverted model. To serve them in FP4, see `paddle-fp4 export`."
    )


def check_float(name: str, x: object, *, quantized: bool = False) -> str:
    """Return the dtype of a floating-point tensor with at least one axis."""
    if quantized and isinstance(x, QuantizedTensor):
        return x.dtype
    if not paddle.in_dynamic_mode():
        refuse_static_graph()
    if not isinstance(x, paddle.Tensor):
        allowed = "a paddle.Tensor or a QuantizedTensor" if quantized else "a paddle.Tensor"
        raise TypeError(f"{name} is a {type(x).__name__}. It must be {allowed}.")
    dtype = dtype_name(x.dtype)
    if dtype not in FLOAT_DTYPES:
        raise TypeError(
            f"{name} has dtype {dtype}. It may be: {', '.join(FLOAT_DTYPES)}. Cast it with astype."
        )
    if not x.shape:
        raise ValueError(f"{name} is a scalar. It needs at least one axis.")
    return dtype


def check_sizes(x: Sequence[int], w: Sequence[int], names: tuple[str, str]) -> None:
    if x[-1] != w[0]:
        raise ValueError(
            f"{names[0]} has shape {list(x)} and {names[1]} {list(w)}. "
            f"The last size of {names[0]} must equal the first of {names[1]}."
        )


def check_matrices(
    x: Matrix, w: Matrix, bias: paddle.Tensor | None, names: tuple[str, str] = ("x", "w")
) -> str:
    """Check [..., k] by [k, n] plus [n], and return the product's dtype, which is that of `x`."""
    dtype = check_float(names[0], x, quantized=True)
    check_float(names[1], w, quantized=True)
    if len(w.shape) != 2:
        raise ValueError(f"{names[1]} has shape {list(w.shape)}. It must be a matrix, [in, out].")
    check_sizes(x.shape, w.shape, names)
    if bias is not None:
        check_float("bias", bias)
        if list(bias.shape) != [w.shape[1]]:
            raise ValueError(
                f"bias has shape {list(bias.shape)}. It must be [{w.shape[1]}], one for each output."
            )
    return dtype
