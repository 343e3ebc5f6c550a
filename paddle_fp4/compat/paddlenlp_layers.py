"""Teaches `convert` PaddleNLP's layers. LoRA's base product is quantized, and its low-rank branch is not."""

from __future__ import annotations

import functools
import sys
from typing import Any

import paddle
from paddle import Tensor
from paddle.distributed.fleet.layers.mpu import mp_ops
from paddle.distributed.fleet.utils.sequence_parallel_utils import AllGatherOp, ReduceScatterOp

from paddle_fp4 import nn
from paddle_fp4.nn.convert import Report, register_counterpart
from paddle_fp4.nn.features import gather_features, split_features


class _LoRA(nn.QuantizedLinear):
    """`convert` joins one of these with the layer's own class, which supplies the parameters."""

    def forward(self, x: Tensor, *_: Any, **__: Any) -> Tensor:
        y = self.project(x)
        return y if self.merged or self.disable_lora else y + self._delta(x).astype(y.dtype)

    def _delta(self, x: Tensor) -> Tensor:
        return self._communicate(self.lora_dropout(x) @ self.lora_A) @ self.lora_B * self.scaling

    def _communicate(self, low_rank: Tensor) -> Tensor:
        return low_rank

    def merge(self) -> None:
        if self.weight is None:
            raise ValueError(
                "LoRA cannot be merged into a packed weight. Load the adapter without fp4_freeze."
            )
        super().merge()


class _Plain(_LoRA, nn.Linear):  # type: ignore[misc]  # Paddle names the argument `input`.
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


class _Column(_LoRA, nn.ColumnParallelLinear):
    def _delta(self, x: Tensor) -> Tensor:
        delta = super()._delta(x)
        return (
            gather_features(delta, self.model_parallel_group) if self.gather_output and self.is_mp else delta
        )

    def _communicate(self, low_rank: Tensor) -> Tensor:
        return mp_ops._c_identity(low_rank, group=self.model_parallel_group) if self.is_mp else low_rank


class _Row(_LoRA, nn.RowParallelLinear):
    def _delta(self, x: Tensor) -> Tensor:
        whole = self.is_mp and not self.input_is_parallel
        return super()._delta(split_features(x, self.model_parallel_group) if whole else x)

    def _communicate(self, low_rank: Tensor) -> Tensor:
        return mp_ops._mp_allreduce(low_rank, group=self.model_parallel_group) if self.is_mp else low_rank


class _ColumnSequence(_LoRA, nn.ColumnSequenceParallelLinear):
    def _communicate(self, low_rank: Tensor) -> Tensor:
        return AllGatherOp.apply(low_rank) if self.is_mp else low_rank


class _RowSequence(_LoRA, nn.RowSequenceParallelLinear):
    def _communicate(self, low_rank: Tensor) -> Tensor:
        return ReduceScatterOp.apply(low_rank) if self.is_mp else low_rank


_REFINED = "paddlenlp.transformers.refined_recompute"


class _NotRecomputed(nn.QuantizedLinear):
    """A linear that `refined_recompute` runs once: its output is kept, and so is what it saves."""

    def forward(self, x: Tensor) -> Any:
        # Given `x` as an argument, PaddleNLP would expect it among the saved tensors, where its codes are.
        return sys.modules[_REFINED].no_recompute(lambda: self.project(x))


class _RefinedColumn(_NotRecomputed, nn.ColumnParallelLinear): ...


class _RefinedRow(_NotRecomputed, nn.RowParallelLinear): ...


class _RefinedColumnSequence(_NotRecomputed, nn.ColumnSequenceParallelLinear): ...


class _RefinedRowSequence(_NotRecomputed, nn.RowSequenceParallelLinear): ...


_TARGETS: dict[str, dict[str, type[nn.QuantizedLinear]]] = {
    "paddlenlp.peft.lora.lora_layers": {
        "LoRALinear": _Plain,
        "ColumnParallelLoRALinear": _Column,
        "RowParallelLoRALinear": _Row,
        "ColumnSequenceParallelLoRALinear": _ColumnSequence,
        "RowSequenceParallelLoRALinear": _RowSequence,
    },
    _REFINED: {
        "RRColumnParallelLinear": _RefinedColumn,
        "RRRowParallelLinear": _RefinedRow,
        "RRColumnSequenceParallelLinear": _RefinedColumnSequence,
        "RRRowSequenceParallelLinear": _RefinedRowSequence,
    },
    # These exist only on an NPU with FLAGS_NPU_MC2 set. Their forward is what the mc2 backend does.
    "paddlenlp.transformers.mc2_parallel_linear": {
        "MC2ColumnSeqParallelLinear": nn.ColumnSequenceParallelLinear,
        "MC2RowSeqParallelLinear": nn.RowSequenceParallelLinear,
    },
}


@functools.wraps(nn.convert)
def convert(*args: Any, **kwargs: Any) -> Report:
    # A model can hold PaddleNLP's layers only if they have been imported, so this imports nothing.
    for module, targets in _TARGETS.items():
        for name, target in targets.items():
            theirs = getattr(sys.modules.get(module), name, None)
            if theirs is not None:
                register_counterpart(theirs, target)
    return nn.convert(*args, **kwargs)
