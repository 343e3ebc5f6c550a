"""The libraries' LoRA linears. The base product is quantized, and the low-rank branch is not."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import Tensor
from paddle.distributed.fleet.layers.mpu import mp_ops
from paddle.distributed.fleet.utils.sequence_parallel_utils import AllGatherOp, ReduceScatterOp

from paddle_fp4 import nn
from paddle_fp4.nn.features import gather_features, split_features


class _LoRA(nn.QuantizedLinear):
    """`convert` mixes one of these into the library's class, which has the parameters.

    Stored pickles hold these classes' names.
    """

    def forward(self, x: Tensor, *_: Any, **__: Any) -> Tensor:
        y = self.project(x)
        return y if self.merged or self.disable_lora else y + self._delta(x).astype(y.dtype)

    def _delta(self, x: Tensor) -> Tensor:
        """Return what the low-rank branch adds to the output."""
        return self._communicate(self.lora_dropout(x) @ self.lora_A) @ self.lora_B * self.scaling

    def _communicate(self, low_rank: Tensor) -> Tensor:
        """Apply what goes between the two factors: in a parallel layer, its collective."""
        return low_rank

    def merge(self) -> None:
        if self.weight is None:
            raise ValueError(
                "LoRA cannot be merged into a packed weight. Load the adapter without fp4_freeze."
            )
        super().merge()


class Basic(_LoRA, nn.Linear): ...  # type: ignore[misc]  # Paddle names the argument `input`.


class Plain(Basic):
    """PaddleNLP's plain LoRA linear, which also has PiSSA, MoRA and MoSLoRA."""

    apply_pissa: bool

    def project(self, x: Tensor) -> Tensor:
        if self.pissa and not self.apply_pissa:
            with paddle.no_grad():
                self.pissa_init(self.r)
            self.apply_pissa = True
        return super().project(x)

    def _delta(self, x: Tensor) -> Tensor:
        return self._apply_mora(self.lora_dropout(x)) if self.use_mora else super()._delta(x)

    def _communicate(self, low_rank: Tensor) -> Tensor:
        return low_rank @ self.lora_AB if self.lora_use_mixer else low_rank


class Column(_LoRA, nn.ColumnParallelLinear):
    def _delta(self, x: Tensor) -> Tensor:
        delta = super()._delta(x)
        if self.gather_output and self.is_mp:
            return gather_features(delta, self.model_parallel_group)
        return delta

    def _communicate(self, low_rank: Tensor) -> Tensor:
        return mp_ops._c_identity(low_rank, group=self.model_parallel_group) if self.is_mp else low_rank


class Row(_LoRA, nn.RowParallelLinear):
    def _delta(self, x: Tensor) -> Tensor:
        if self.is_mp and not self.input_is_parallel:
            x = split_features(x, self.model_parallel_group)
        return super()._delta(x)

    def _communicate(self, low_rank: Tensor) -> Tensor:
        return mp_ops._mp_allreduce(low_rank, group=self.model_parallel_group) if self.is_mp else low_rank


class ColumnSequence(_LoRA, nn.ColumnSequenceParallelLinear):
    def _communicate(self, low_rank: Tensor) -> Tensor:
        return AllGatherOp.apply(low_rank) if self.is_mp else low_rank


class RowSequence(_LoRA, nn.RowSequenceParallelLinear):
    def _communicate(self, low_rank: Tensor) -> Tensor:
        return ReduceScatterOp.apply(low_rank) if self.is_mp else low_rank


class _ForFleet(_LoRA):
    """PaddleFleet expects `(output, bias still to add)`. The bias is in our output already."""

    def forward(self, x: Tensor, *_: Any, **__: Any) -> Any:
        return super().forward(x), None


class FleetBasic(_ForFleet, Basic): ...  # type: ignore[misc]


class FleetColumn(_ForFleet, Column): ...


class FleetRow(_ForFleet, Row): ...


class FleetColumnSequence(_ForFleet, ColumnSequence): ...


class FleetRowSequence(_ForFleet, RowSequence): ...
