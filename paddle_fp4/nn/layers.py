"""The linear layers. Each has the arguments, parameters and state keys of Paddle's of that name."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import paddle
from paddle import Tensor
from paddle.distributed.fleet import meta_parallel
from paddle.distributed.fleet.layers.mpu import random as mpu_random
from paddle.distributed.fleet.utils import sequence_parallel_utils

from paddle_fp4.core.layer import COLUMN, COLUMN_SEQUENCE, ROW, ROW_SEQUENCE
from paddle_fp4.core.recipe import Recipe, resolve
from paddle_fp4.nn.base import QuantizedLinear, settings_from_env
from paddle_fp4.nn.features import gather_features, split_features
from paddle_fp4.nn.function import apply_linears
from paddle_fp4.paddle_api.fleet import fleet_group, private_generator, start_parallel_linear


def check_features(**sizes: object) -> None:
    for name, size in sizes.items():
        if isinstance(size, bool) or not hasattr(size, "__index__") or size.__index__() < 1:
            raise ValueError(f"{name}={size!r} is not a positive whole number.")


class Linear(QuantizedLinear, paddle.nn.Linear):
    """`paddle.nn.Linear` with quantized GEMMs in forward and backward.

    Args:
        in_features: The input's last size.
        out_features: The output's last size.
        weight_attr: As for Paddle's layer.
        bias_attr: As for Paddle's layer. False leaves the bias out.
        name: As for Paddle's layer.
        recipe: A `Recipe`, or its text. None takes it from the environment, whose default is "fp4".
        return_residual: Return `(y, x)`. Use that `x` for the skip connection, and its gradient is added
            inside a GEMM.

    Example:
        >>> layer = fp4.Linear(64, 32, recipe="fp4")
        >>> layer(paddle.randn([8, 64])).mean().backward()
        >>> list(layer.weight.grad.shape)
        [64, 32]
    """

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
        self.configure(resolve(recipe), settings_from_env())

    def forward(self, input: Tensor) -> Any:
        outputs = apply_linears(self.linear_params(), input, return_residual=self.return_residual)
        return tuple(outputs) if self.return_residual else outputs[0]


class FusedLinear(QuantizedLinear, paddle.incubate.nn.FusedLinear):
    """What `convert` makes of Paddle's. With `transpose_weight`, its weight stays [out, in]."""

    forward = Linear.forward  # type: ignore[assignment]  # Paddle names the argument `input`.
    return_residual = False

    def as_multiplied(self, weight: Tensor) -> Tensor:
        return weight.t() if self.transpose_weight else weight


def shard_generator(group: Any) -> AbstractContextManager[Any]:
    """Give each rank's shard other initial values, by fleet's tracker or else by a seed of its own."""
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
        in_features: int,
        out_features: int,
        weight_attr: Any,
        has_bias: Any,
        group: Any,
        name: str | None,
        *,
        splits_columns: bool,
    ) -> None:
        check_features(in_features=in_features, out_features=out_features)
        start_parallel_linear(self, name, weight_attr)
        group = fleet_group() if group is None else group
        self.model_parallel_group = group
        self.world_size: int = 1 if group is None else group.nranks
        self.rank: int = 0 if group is None else group.rank
        self.is_mp = self.world_size > 1
        self.in_features, self.out_features = in_features, out_features
        if splits_columns:
            out_features = self.output_size_per_partition = self._per_rank("out_features", out_features)
        else:
            in_features = self.input_size_per_partition = self._per_rank("in_features", in_features)
        dtype = paddle.get_default_dtype()
        with shard_generator(group):
            self.weight = self.create_parameter([in_features, out_features], weight_attr, dtype)
        self.bias = self.create_parameter([out_features], dtype=dtype, is_bias=True) if has_bias else None
        self._mark_split(self.weight, axis=1 if splits_columns else 0)
        if splits_columns and self.bias is not None:
            self._mark_split(self.bias, axis=0)

    def _per_rank(self, name: str, size: int) -> int:
        if size % self.world_size:
            raise ValueError(f"{name}={size} does not divide among {self.world_size} ranks.")
        return size // self.world_size

    def _mark_split(self, parameter: Any, axis: int) -> None:
        parameter.is_distributed = self.is_mp
        if self.is_mp:
            parameter.split_axis = axis

    def sharded_state_dict(self, structured_name_prefix: str = "") -> Any:
        group, group_of_fleet = self.model_parallel_group, fleet_group()
        uses_fleets_group = (
            group is not None and group_of_fleet is not None and group.ranks == group_of_fleet.ranks
        )
        if uses_fleets_group or (self.is_mp and self.packed_weight is not None):
            return super().sharded_state_dict(structured_name_prefix)
        # Paddle's own method assumes that the layer's group is fleet's.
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
        wire: int | str | None = None,
    ) -> None:
        sequence = self.layout == COLUMN_SEQUENCE
        if sequence and gather_output:
            raise ValueError("gather_output=True does not go with sequence parallelism. Pass False.")
        self._build(in_features, out_features, weight_attr, has_bias, mp_group, name, splits_columns=True)
        self.gather_output = not sequence if gather_output is None else gather_output
        self.fuse_matmul_bias = fuse_matmul_bias  # the bias is always fused
        self.configure(resolve(recipe), settings_from_env(backend, wire))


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
        wire: int | str | None = None,
    ) -> None:
        sequence = self.layout == ROW_SEQUENCE
        if sequence and input_is_parallel is not None and not input_is_parallel:
            raise ValueError("input_is_parallel=False does not go with sequence parallelism. Pass True.")
        self._build(in_features, out_features, weight_attr, has_bias, mp_group, name, splits_columns=False)
        self.input_is_parallel = sequence if input_is_parallel is None else input_is_parallel
        self.fuse_matmul_bias = fuse_matmul_bias  # the bias is always fused
        if sequence and self.is_mp and self.bias is not None:
            # Its gradient covers this rank's tokens. Fleet's hook adds the other ranks'.
            sequence_parallel_utils.mark_as_sequence_parallel_parameter(self.bias)
        self.configure(resolve(recipe), settings_from_env(backend, wire))


class ColumnParallelLinear(_ColumnLinear, meta_parallel.ColumnParallelLinear):
    """A quantized linear whose columns are split over ranks. Backward all-reduces the input's gradient.

    Args:
        in_features: The input's last size.
        out_features: The output's last size, over all ranks.
        weight_attr: As for Paddle's layer.
        has_bias: Whether to add a bias.
        gather_output: Whether to all-gather the ranks' output columns. None means True.
        fuse_matmul_bias: Accepted as in Paddle's layer. The bias is always fused.
        mp_group: The tensor-parallel group. None means fleet's, or one rank before `fleet.init`.
        name: As for Paddle's layer.
        recipe: A `Recipe`, or its text. None takes it from the environment, whose default is "fp4".
        backend: The communication backend. None takes it from the environment, whose default is "auto".
        wire: The bits in which sums and gradients travel: 8, 16 or "auto". None takes it likewise.

    Example:
        >>> layer = fp4.ColumnParallelLinear(64, 128, has_bias=True, gather_output=False)
        >>> y = layer(paddle.randn([8, 2, layer.weight.shape[0]]))
    """

    layout = COLUMN

    def project(self, x: Tensor) -> Tensor:
        y = super().project(x)
        return gather_features(y, self.model_parallel_group) if self.gather_output and self.is_mp else y


class RowParallelLinear(_RowLinear, meta_parallel.RowParallelLinear):
    """A quantized linear whose weight's rows are split over ranks. Forward all-reduces the ranks' products.

    Args:
        in_features: The input's last size, over all ranks.
        out_features: The output's last size.
        weight_attr: As for Paddle's layer.
        has_bias: Whether to add a bias.
        input_is_parallel: Whether the input has only this rank's features. None means False.
        fuse_matmul_bias: Accepted as in Paddle's layer. The bias is always fused.
        mp_group: The tensor-parallel group. None means fleet's, or one rank before `fleet.init`.
        name: As for Paddle's layer.
        recipe: A `Recipe`, or its text. None takes it from the environment, whose default is "fp4".
        backend: The communication backend. None takes it from the environment, whose default is "auto".
        wire: The bits in which sums and gradients travel: 8, 16 or "auto". None takes it likewise.

    Example:
        >>> layer = fp4.RowParallelLinear(128, 64, input_is_parallel=True)
        >>> y = layer(paddle.randn([8, 2, layer.weight.shape[0]]))
    """

    layout = ROW

    def project(self, x: Tensor) -> Tensor:
        needs_split = self.is_mp and not self.input_is_parallel
        return super().project(split_features(x, self.model_parallel_group) if needs_split else x)


class ColumnSequenceParallelLinear(_ColumnLinear, sequence_parallel_utils.ColumnSequenceParallelLinear):
    """All-gathers the ranks' quantized tokens along axis 0, and multiplies them by this rank's columns.

    Args:
        in_features: The input's last size.
        out_features: The output's last size, over all ranks.
        weight_attr: As for Paddle's layer.
        has_bias: Whether to add a bias.
        gather_output: Must be None or False.
        fuse_matmul_bias: Accepted as in Paddle's layer. The bias is always fused.
        mp_group: The tensor-parallel group. None means fleet's, or one rank before `fleet.init`.
        name: As for Paddle's layer.
        recipe: A `Recipe`, or its text. None takes it from the environment, whose default is "fp4".
        backend: The communication backend. None takes it from the environment, whose default is "auto".
        wire: The bits in which sums and gradients travel: 8, 16 or "auto". None takes it likewise.

    Example:
        >>> layer = fp4.ColumnSequenceParallelLinear(64, 128, has_bias=True)
        >>> y = layer(paddle.randn([8, 2, layer.weight.shape[0]]))
    """

    layout = COLUMN_SEQUENCE


class RowSequenceParallelLinear(_RowLinear, sequence_parallel_utils.RowSequenceParallelLinear):
    """Multiplies by this rank's rows, and reduce-scatters the products along axis 0, the tokens.

    Args:
        in_features: The input's last size, over all ranks.
        out_features: The output's last size.
        weight_attr: As for Paddle's layer.
        has_bias: Whether to add a bias.
        input_is_parallel: Must be None or True.
        fuse_matmul_bias: Accepted as in Paddle's layer. The bias is always fused.
        mp_group: The tensor-parallel group. None means fleet's, or one rank before `fleet.init`.
        name: As for Paddle's layer.
        recipe: A `Recipe`, or its text. None takes it from the environment, whose default is "fp4".
        backend: The communication backend. None takes it from the environment, whose default is "auto".
        wire: The bits in which sums and gradients travel: 8, 16 or "auto". None takes it likewise.

    Example:
        >>> layer = fp4.RowSequenceParallelLinear(128, 64)
        >>> y = layer(paddle.randn([8, 2, layer.weight.shape[0]]))
    """

    layout = ROW_SEQUENCE
