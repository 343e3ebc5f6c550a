"""Checks of the tensors that users pass."""

from __future__ import annotations

import paddle

from paddle_fp4.core.protocols import FLOAT_DTYPES
from paddle_fp4.core.tensor import Matrix, QuantizedTensor, dtype_name


def check_float(name: str, x: object, *, quantized: bool = False) -> str:
    """Return the dtype of a floating-point tensor with at least one axis."""
    if quantized and isinstance(x, QuantizedTensor):
        return x.dtype
    if not isinstance(x, paddle.Tensor):
        allowed = "a paddle.Tensor or a QuantizedTensor" if quantized else "a paddle.Tensor"
        raise TypeError(f"{name} is a {type(x).__name__}. It must be {allowed}.")
    dtype = dtype_name(x.dtype)
    if dtype not in FLOAT_DTYPES:
        raise TypeError(
            f"{name} has dtype {dtype}. It may be: {', '.join(FLOAT_DTYPES)}. Cast it with astype."
        )
    if x.ndim == 0:
        raise ValueError(f"{name} is a scalar. It needs at least one axis.")
    return dtype


def check_matrices(
    x: Matrix, w: Matrix, bias: paddle.Tensor | None, names: tuple[str, str] = ("x", "w")
) -> str:
    """Check [..., k] by [k, n] plus [n], and return the product's dtype, which is that of `x`."""
    dtype = check_float(names[0], x, quantized=True)
    check_float(names[1], w, quantized=True)
    if len(w.shape) != 2:
        raise ValueError(f"{names[1]} has shape {list(w.shape)}. It must be a matrix, [in, out].")
    if x.shape[-1] != w.shape[0]:
        raise ValueError(
            f"{names[0]} has shape {list(x.shape)} and {names[1]} {list(w.shape)}. "
            f"The last size of {names[0]} must equal the first of {names[1]}."
        )
    if bias is not None:
        check_float("bias", bias)
        if list(bias.shape) != [w.shape[1]]:
            raise ValueError(
                f"bias has shape {list(bias.shape)}. It must be [{w.shape[1]}], one for each output."
            )
    return dtype
