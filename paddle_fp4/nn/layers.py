"""The five linear layers. Each has the arguments, parameters and state keys of Paddle's of that name."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import paddle
from paddle import Tensor
from paddle.distributed.fleet import meta_parallel
from paddle.distributed.fleet.layers.mpu import random as mpu_random
from paddle.distributed.fleet.utils import sequence_parallel_utils

from paddle_fp4.core import linear
from paddle_fp4.core.recipe import Recipe
from paddle_fp4.nn.base import QuantizedLinear
from paddle_fp4.nn.features import gather_features, split_features
from paddle_fp4.nn.function import apply_block
from paddle_fp4.paddle_api.fleet import fleet_group, private_generator, start_parallel_linear


def check_features(**sizes: object) -> None:
    for name, size in sizes.items():
        if isinstance(size, bool) or not hasattr(size, "__index__") or size.__index__() < 1:
            raise ValueError(f"{name}={size!r} is not a positive whole number.")


class Linear(QuantizedLinear, paddle.nn.Linear):
    """With `return_residual` it returns `(y, x)`, and adds the second's gradient inside a GEMM."""

    return_residual = False

    def __init__(
        self,
        in_features: int,
        out_features: int,
        weight_attr: Any = None,
        bias_attr: Any = None,
        name: str | None = None,
        *,
        recipe: Recipe | str | None = None,
        return_residual: bool = False,
    ) -> None:
        check_features(in_features=in_features, out_features=out_features)
        super().__init__(in_features, out_features, weight_attr, bias_attr, name)
        self.return_residual = return_residual
        self.configure(recipe)

    def forward(self, input: Tensor) -> Any:
        outputs = apply_block([self.part()], input, return_residual=self.return_residual)
        return tuple(outputs) if self.return_residual else outputs[0]


def shard_generator(group: Any) -> AbstractContextManager[Any]:
    """Give each rank's shard other random values: by fleet's tracker, or else by a seed of the rank's own."""
    if group is None or group.nranks == 1:
        return nullcontext()
    tracker = mpu_random.get_rng_state_tracker()
    if mpu_random.MODEL_PARALLEL_RNG not in tracker.get_states_tracker():
        return private_generator(int(paddle.randint(1, 2**30, [1]).item()) + group.rank)
    return tracker.rng_state()


class _ParallelLinear(QuantizedLinear):
    """Builds the parameters itself, because Paddle's constructors need `fleet.init` even on one rank."""

    def _build(
        self,
        features: tuple[int, int],
        axis: int,
        weight_attr: Any,
        has_bias: Any,
        group: Any,
        name: str | None,
    ) -> None:
        check_features(in_features=features[0], out_features=features[1])
        start_parallel_linear(self, name, weight_attr)
        group = fleet_group() if group is None else group
        self.model_parallel_group = group
        self.world_size: int = 1 if group is None else group.nranks
        self.rank: int = 0 if group is None else group.rank
        self.is_mp = self.world_size > 1
        self.in_features, self.out_features = shape = list(features)
        if shape[axis] % self.world_size:
            argument = ("in_features", "out_features")[axis]
            raise ValueError(f"{argument}={shape[axis]} does not divide among {self.world_size} ranks.")
        shape[axis] //= self.world_size
        setattr(self, ("input_size_per_partition", "output_size_per_partition")[axis], shape[axis])
        dtype = paddle.get_default_dtype()
        with shard_generator(group):
            self.weight = self.create_parameter(shape, weight_attr, dtype)
        self.bias = self.create_parameter(shape[1:], dtype=dtype, is_bias=True) if has_bias else None
        for parameter, split_axis in ((self.weight, axis), (self.bias if axis == 1 else None, 0)):
            if parameter is not None:
                parameter.is_distributed = self.is_mp
                if self.is_mp:
                    parameter.split_axis = split_axis

    def sharded_state_dict(self, structured_name_prefix: str = "") -> Any:
        group, fleets = self.model_parallel_group, fleet_group()
        is_fleets = group is not None and fleets is not None and group.ranks == fleets.ranks
        if is_fleets or (self.is_mp and self.packed_weight is not None):
            return super().sharded_state_dict(structured_name_prefix)
        # Paddle's own method takes fleet's group for the layer's.
        entries = paddle.nn.Layer.sharded_state_dict(self, structured_name_prefix)
        for key, entry in entries.items():
            if (axis := getattr(entry.local_tensor, "split_axis", None)) is not None:
                entries[key] = paddle.distributed.shard_weight(key, entry.local_tensor, axis, group)
        return entries


class _ColumnLinear(_ParallelLinear):
    def __init__(
        self,
        in_features: int,
        out_features: int,
        weight_attr: Any = None,
        has_bias: bool | None = None,
        gather_output: bool | None = None,
        fuse_matmul_bias: bool = False,
        mp_group: Any = None,
        name: str | None = None,
        *,
        recipe: Recipe | str | None = None,
        backend: str | None = None,
    ) -> None:
        sequence = self.layout == linear.COLUMN_SEQUENCE
        if sequence and gather_output:
            raise ValueError("gather_output=True does not go with sequence parallelism. Pass False.")
        self._build((in_features, out_features), 1, weight_attr, has_bias, mp_group, name)
        self.gather_output = not sequence if gather_output is None else gather_output
        self.fuse_matmul_bias = fuse_matmul_bias  # the bias is always fused
        self.configure(recipe, backend)


class _RowLinear(_ParallelLinear):
    def __init__(
        self,
        in_features: int,
        out_features: int,
        weight_attr: Any = None,
        has_bias: bool = True,
        input_is_parallel: bool | None = None,
        fuse_matmul_bias: bool = False,
        mp_group: Any = None,
        name: str | None = None,
        *,
        recipe: Recipe | str | None = None,
        backend: str | None = None,
    ) -> None:
        sequence = self.layout == linear.ROW_SEQUENCE
        if sequence and input_is_parallel is not None and not input_is_parallel:
            raise ValueError("input_is_parallel=False does not go with sequence parallelism. Pass True.")
        self._build((in_features, out_features), 0, weight_attr, has_bias, mp_group, name)
        self.input_is_parallel = sequence if input_is_parallel is None else input_is_parallel
        self.fuse_matmul_bias = fuse_matmul_bias  # the bias is always fused
        if sequence and self.is_mp and self.bias is not None:
            # Its gradient covers this rank's tokens. Fleet's hook adds the other ranks'.
            sequence_parallel_utils.mark_as_sequence_parallel_parameter(self.bias)
        self.configure(recipe, backend)


class ColumnParallelLinear(_ColumnLinear, meta_parallel.ColumnParallelLinear):
    """Splits the weight's columns. `gather_output` is on by default."""

    layout = linear.COLUMN

    def project(self, x: Tensor) -> Tensor:
        y = super().project(x)
        return gather_features(y, self.model_parallel_group) if self.gather_output and self.is_mp else y


class RowParallelLinear(_RowLinear, meta_parallel.RowParallelLinear):
    """Splits the weight's rows and sums the ranks' products. `input_is_parallel` is off by default."""

    layout = linear.ROW

    def project(self, x: Tensor) -> Tensor:
        whole = self.is_mp and not self.input_is_parallel
        return super().project(split_features(x, self.model_parallel_group) if whole else x)


class ColumnSequenceParallelLinear(_ColumnLinear, sequence_parallel_utils.ColumnSequenceParallelLinear):
    """Gathers the ranks' tokens, packed, and multiplies them by this rank's columns."""

    layout = linear.COLUMN_SEQUENCE


class RowSequenceParallelLinear(_RowLinear, sequence_parallel_utils.RowSequenceParallelLinear):
    """Sums the ranks' products and leaves each rank its own tokens."""

    layout = linear.ROW_SEQUENCE
