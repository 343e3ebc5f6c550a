"""MS-AMP's FP4 quantizer, by its names and with its values."""

from __future__ import annotations

import paddle
from paddle import Tensor

from paddle_fp4.config.errors import check_choice, check_clip
from paddle_fp4.ops.tensors import dge, quantize
from paddle_fp4.paddle_api.amp import exact_ops

__all__ = ["FP4_QUANTIZER"]

_ROUNDINGS = {"e1m2": "nearest_even", "e2m1": "nearest_up"}


class FP4_QUANTIZER:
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
        """Round to FP4 and back with power-of-two scales. `nan_existed` has no effect, as in MS-AMP."""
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
        """Return DGE's factor at values that are already scaled to e2m1's range."""
        return dge(input_tensor, k, power_clamp_max)
