"""MS-AMP's FP4 quantizer, with the same interface and the same results."""

from __future__ import annotations

import paddle
from paddle import Tensor

from paddle_fp4.config.errors import check_choice, check_clip
from paddle_fp4.ops.tensors import dge, quantize
from paddle_fp4.paddle_api.amp import exact_ops

__all__ = ["FP4_QUANTIZER"]

_ROUNDINGS = {"e1m2": "nearest_even", "e2m1": "nearest_up"}


class FP4_QUANTIZER:
    """MS-AMP's class of the same name, for Paddle tensors. It has only static methods.

    Example:
        >>> from paddle_fp4.compat.msamp import FP4_QUANTIZER
        >>> rounded = FP4_QUANTIZER.quantize_simulate_fp4_in_bf16(paddle.randn([8, 64]), format="e2m1")
    """

    @staticmethod
    def quantize_simulate_fp4_in_bf16(
        input_tensor: Tensor,
        format: str = "e1m2",
        nan_existed: bool = False,
        channel_wise: bool = False,
        token_wise: bool = False,
        outlier_clip: bool = False,
        clip_threshold: float = 0.99,
        residual_compensation: bool = False,
        return_scaled_input_for_bwd: bool = False,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Round to FP4 and back, with scales that are powers of two.

        Args:
            input_tensor: The values.
            format: "e1m2" or "e2m1".
            nan_existed: Has no effect, as in MS-AMP.
            channel_wise: Use a scale for each column.
            token_wise: Use a scale for each row. With neither, the tensor has one scale.
            outlier_clip: Clamp the outliers before scaling.
            clip_threshold: The upper quantile of that clamp: 0.99 clamps 1% at each end.
            residual_compensation: Add back what the clamp cut off.
            return_scaled_input_for_bwd: Also return the scaled input, for `apply_DGE_item`.

        Returns:
            The rounded values in the input's dtype, or a pair of them and the scaled input.

        Example:
            >>> from paddle_fp4.compat.msamp import FP4_QUANTIZER
            >>> x = paddle.to_tensor([[0.4, 1.1, 2.8, 6.0]])
            >>> FP4_QUANTIZER.quantize_simulate_fp4_in_bf16(x, format="e2m1").tolist()
            [[0.5, 1.0, 3.0, 6.0]]
        """
        check_choice("format", format, _ROUNDINGS)
        if channel_wise and token_wise:
            raise ValueError("channel_wise and token_wise are both set. At most one may be.")
        if outlier_clip:
            check_clip(clip_threshold, "clip_threshold")
        packed = quantize(
            input_tensor,
            format,
            "channel" if channel_wise else "token" if token_wise else "tensor",
            scaling="pow2",
            rounding=_ROUNDINGS[format],
            clip=clip_threshold if outlier_clip else None,
            compensate=residual_compensation,
        )
        if not return_scaled_input_for_bwd:
            return packed.dequantize()
        with exact_ops():
            scales = paddle.where(packed.scales <= 0, paddle.ones_like(packed.scales), packed.scales)
            scales = scales.reshape([*packed.shape[:-1], 1]) if token_wise else scales
            scaled = (input_tensor.astype("float32") / scales).astype(input_tensor.dtype)
        return packed.dequantize(), scaled

    @staticmethod
    def apply_DGE_item(input_tensor: Tensor, k: float = 5.0, power_clamp_max: float = 3.0) -> Tensor:
        """Compute the factor by which DGE multiplies a weight's gradient.

        Args:
            input_tensor: The weight, already scaled to e2m1's range.
            k: How closely the estimator follows the rounding's steps.
            power_clamp_max: The largest factor.

        Returns:
            A factor for each value.

        Example:
            >>> from paddle_fp4.compat.msamp import FP4_QUANTIZER
            >>> FP4_QUANTIZER.apply_DGE_item(paddle.to_tensor([[2.5]])).tolist()
            [[3.0]]
        """
        return dge(input_tensor, k, power_clamp_max)
