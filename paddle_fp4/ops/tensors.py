"""The public functions on tensors."""

from __future__ import annotations

import math
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from numbers import Integral, Real

import paddle
from paddle import Tensor

from paddle_fp4.config.errors import check_choice, check_switch
from paddle_fp4.core import quantize as steps
from paddle_fp4.core.formats import FP8_FORMATS, Spec
from paddle_fp4.core.operand import DGE_K, DGE_LIMIT, Dge
from paddle_fp4.core.source import Source
from paddle_fp4.core.tensor import Matrix, QuantizedTensor, as_matrix
from paddle_fp4.ops.autograd import AutogradCall, apply_call, needs_gradient
from paddle_fp4.ops.checks import check_float
from paddle_fp4.ops.select import ops_for
from paddle_fp4.ops.state import DelayedScaler, draw_seed
from paddle_fp4.paddle_api.amp import exact_ops
from paddle_fp4.paddle_api.kernels import empty


class _Default(str):
    """Marks an argument that the caller left out, so that a scaler may choose it."""


_E2M1, _E4M3, _TOKEN = _Default("e2m1"), _Default("e4m3"), _Default("token")


def _plain_matrix(x: Matrix) -> Tensor:
    check_float("x", x, quantized=True)
    return as_matrix(x.dequantize() if isinstance(x, QuantizedTensor) else x.detach())


def _scaler_format(scaler: DelayedScaler | None, format: str) -> str:
    if scaler is None:
        return str(format) if isinstance(format, _Default) else format
    if not isinstance(scaler, DelayedScaler):
        raise TypeError(f"scaler is a {type(scaler).__name__}. It must be a DelayedScaler or None.")
    if not isinstance(format, _Default) and format != scaler.format:
        raise ValueError(
            f"format={format!r} differs from the scaler's, {scaler.format!r}. They must be equal."
        )
    return str(scaler.format)


def _history(scaler: DelayedScaler | None) -> AbstractContextManager[steps.History | None]:
    return nullcontext() if scaler is None else scaler._advancing()


def _noise(rounding: str, seed: int | None) -> steps.Noise | None:
    if seed is not None and (not isinstance(seed, Integral) or not -(2**63) <= seed < 2**63):
        raise ValueError(f"seed={seed!r} is not a 64-bit integer. Pass one, or None for Paddle's generator.")
    if rounding != "stochastic":
        return None
    if seed is None:
        return steps.Noise(draw_seed(), paddle.distributed.get_rank())
    return steps.Noise(paddle.to_tensor([int(seed)], "int64"))


def quantize(
    x: Matrix,
    format: str = _E2M1,
    granularity: str = _TOKEN,
    *,
    scaling: str | None = None,
    rounding: str = "nearest_even",
    clip: float | None = None,
    compensate: bool = True,
    seed: int | None = None,
    scaler: DelayedScaler | None = None,
) -> QuantizedTensor:
    """Quantize a tensor to 4 or 8 bits, packed along its last axis. docs/numerics.md gives the arithmetic.

    Args:
        x: A tensor in float32, bfloat16 or float16, or a `QuantizedTensor`.
        format: "e2m1", "e1m2", "e4m3", "e5m2", "mxfp4" or "nvfp4". With a scaler, the default is its format.
        granularity: What shares a scale: "token" (a row), "channel" (a column) or "tensor". mxfp4 and nvfp4
            use "block", and nvfp4 may use "tile" (16 x 16). With a scaler, the default is "tensor".
        scaling: How a scale is rounded: "exact" or "pow2"; for mxfp4 "floor" or "rceil"; for nvfp4 also
            "mse". None means the first of those.
        rounding: "nearest_even", "nearest_up" or "stochastic".
        clip: A quantile in (0.5, 1]. 0.99 clamps the 1% of outliers at each end before scaling.
        compensate: Whether to keep the clamped outliers beside the codes.
        seed: The seed of stochastic rounding. None draws one from Paddle's generator.
        scaler: A `DelayedScaler`, which takes an FP8 scale from earlier amaxes.

    Returns:
        A `QuantizedTensor`. A grouped layer that takes it passes a gradient back to `x`.

    Example:
        >>> packed = fp4.quantize(paddle.randn([8, 256]), "e2m1", clip=0.99)
        >>> list(packed.dequantize().shape)
        [8, 256]
    """
    format = _scaler_format(scaler, format)
    if isinstance(granularity, _Default):
        granularity = "token" if scaler is None else "tensor"
    spec = Spec.checked(format, granularity, scaling, rounding, clip, compensate)
    if scaler is not None and (granularity != "tensor" or clip not in (None, 1)):
        raise ValueError(
            f"A scaler keeps one scale for the whole tensor, so it needs granularity='tensor' and no clip, "
            f"not granularity={granularity!r} and clip={clip}."
        )
    with exact_ops():
        matrix, noise = _plain_matrix(x), _noise(rounding, seed)
        with _history(scaler) as history:
            spec = replace(spec, delayed=scaler is not None)
            packed, _ = steps.quantize(ops_for(matrix), Source(matrix), spec, history=history, noise=noise)
    link = apply_call(_Link(list(x.shape)), x)[0] if needs_gradient(x) else None
    return replace(packed, shape=list(x.shape), link=link)


class _Link(AutogradCall):
    """Makes `QuantizedTensor.link`. One element is enough: Paddle doesn't check its gradient's shape."""

    def __init__(self, shape: list[int]) -> None:
        self.shape = shape

    def forward(self, x: Tensor) -> tuple[list[Tensor], None]:
        return [empty([1], x)], None

    def backward(self, _: None, grad: Tensor) -> list[Tensor]:
        return [grad.reshape(self.shape)]


def cast_transpose(
    x: Matrix, format: str = _E4M3, scaler: DelayedScaler | None = None
) -> tuple[QuantizedTensor, QuantizedTensor]:
    """Cast a matrix and its transpose to FP8, with one scale, from one read.

    Args:
        x: A tensor or a `QuantizedTensor`. Its leading axes count as rows.
        format: "e4m3" or "e5m2". With a scaler, the default is its format.
        scaler: A `DelayedScaler`, which takes the scale from earlier amaxes.

    Returns:
        `x` and its transpose, each as a `QuantizedTensor`.

    Example:
        >>> untransposed, transposed = fp4.cast_transpose(paddle.randn([8, 32]))
        >>> untransposed.shape, transposed.shape
        ([8, 32], [32, 8])
    """
    format = _scaler_format(scaler, format)
    check_choice("format", format, FP8_FORMATS, " for cast_transpose")
    with exact_ops():
        matrix = _plain_matrix(x)
        ops = ops_for(matrix)
        with _history(scaler) as history:
            out = steps.cast_transpose(
                ops,
                Source(matrix),
                Spec(format, "tensor"),
                history,
                untransposed=True,
                transposed=True,
                pad=False,
            )

    def packed(name: str, shape: list[int]) -> QuantizedTensor:
        buffers = {"codes": out[name], "scales": out[f"{name}_scale"]}
        return QuantizedTensor(format, "tensor", shape, ops.dtype(matrix), buffers, ops)

    return packed("untransposed", list(x.shape)), packed("transposed", list(matrix.shape)[::-1])


def dge(scaled: Tensor, k: float = DGE_K, limit: float = DGE_LIMIT) -> Tensor:
    """Compute the differentiable gradient estimator (DGE): a smooth slope in place of e2m1's rounding steps.

    Args:
        scaled: Values that are already scaled to e2m1's range, [-6, 6].
        k: How closely the smooth function follows the steps.
        limit: The largest slope.

    Returns:
        The factor for each value's gradient, in the shape of `scaled`.

    Example:
        >>> fp4.dge(paddle.to_tensor([0.25])).tolist()  # halfway between two codes
        [3.0]
    """
    check_float("scaled", scaled)
    for name, value in (("k", k), ("limit", limit)):
        if not isinstance(value, Real) or not 0 < value < math.inf:
            raise ValueError(f"{name}={value!r} is not a positive number.")
    inputs = {"dge_weight": as_matrix(scaled.detach())}
    out = ops_for(scaled).run("dge", inputs, dge_k=float(k), dge_limit=float(limit))
    return out["out"].reshape(scaled.shape)


class _FakeQuantize(AutogradCall):
    def __init__(self, with_dge: bool) -> None:
        self.with_dge = with_dge

    def forward(self, x: Tensor, packed: QuantizedTensor) -> tuple[tuple[Tensor], Dge | None]:
        saved = Dge(as_matrix(x), packed.scales, packed.granularity == "token") if self.with_dge else None
        return (packed.dequantize(),), saved

    def backward(self, saved: Dge | None, grad: Tensor) -> list[Tensor]:
        if saved is None:
            return [grad]
        inputs = {"dge_weight": saved.weight, "dge_scales": saved.scales, "values": as_matrix(grad)}
        return [ops_for(grad).run("dge", inputs, dge_by_row=saved.by_row)["out"].reshape(grad.shape)]


def fake_quantize(
    x: Tensor,
    format: str = _E2M1,
    granularity: str = _TOKEN,
    *,
    scaling: str | None = None,
    rounding: str = "nearest_even",
    clip: float | None = None,
    compensate: bool = True,
    seed: int | None = None,
    scaler: DelayedScaler | None = None,
    dge: bool = False,
) -> Tensor:
    """Quantize and dequantize a tensor, to simulate a format under autograd.

    Args:
        x: A tensor in float32, bfloat16 or float16.
        format: "e2m1", "e1m2", "e4m3", "e5m2", "mxfp4" or "nvfp4". With a scaler, the default is its format.
        granularity: What shares a scale: "token" (a row), "channel" (a column) or "tensor". mxfp4 and nvfp4
            use "block", and nvfp4 may use "tile" (16 x 16). With a scaler, the default is "tensor".
        scaling: How a scale is rounded: "exact" or "pow2"; for mxfp4 "floor" or "rceil"; for nvfp4 also
            "mse". None means the first of those.
        rounding: "nearest_even", "nearest_up" or "stochastic".
        clip: A quantile in (0.5, 1]. 0.99 clamps the 1% of outliers at each end before scaling.
        compensate: Whether to keep the clamped outliers beside the codes.
        seed: The seed of stochastic rounding. None draws one from Paddle's generator.
        scaler: A `DelayedScaler`, which takes an FP8 scale from earlier amaxes.
        dge: Multiply the gradient by `dge`'s slope, which needs e2m1. Otherwise it passes straight through.

    Returns:
        The rounded values, in the shape and dtype of `x`.

    Example:
        >>> fp4.fake_quantize(paddle.to_tensor([[6.0, 2.9, -1.0, 0.1]])).tolist()
        [[6.0, 3.0, -1.0, 0.0]]
    """
    check_float("x", x)
    check_switch("dge", dge)
    if dge and _scaler_format(scaler, format) != "e2m1":
        raise ValueError(f"dge=True needs format='e2m1', not {_scaler_format(scaler, format)!r}.")
    packed = quantize(
        x.detach(),
        format,
        granularity,
        scaling=scaling,
        rounding=rounding,
        clip=clip,
        compensate=compensate,
        seed=seed,
        scaler=scaler,
    )
    return apply_call(_FakeQuantize(dge), x, packed)[0]
