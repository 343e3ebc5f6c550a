"""Runs linears, plain or stacks of experts, under autograd: one, several on one input, or an MLP's."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import paddle
from paddle import Tensor

from paddle_fp4 import comm
from paddle_fp4.core import passes
from paddle_fp4.core.communicator import Comm
from paddle_fp4.core.layer import NO_GRADIENTS, PLAIN, BackwardArgs, ForwardArgs, LayerConfig, Needs
from paddle_fp4.core.passes import PackedRows
from paddle_fp4.core.protocols import Ops
from paddle_fp4.core.quantize import Noise
from paddle_fp4.core.tensor import Matrix
from paddle_fp4.core.tracing.pytree import FlatTree
from paddle_fp4.nn.inputs import expert_counts, experts_input, to_weights_device
from paddle_fp4.nn.reuse import reused_weight
from paddle_fp4.ops import ops_for
from paddle_fp4.ops.autograd import AutogradCall, passed_through, run_call
from paddle_fp4.ops.checks import check_float, check_sizes
from paddle_fp4.ops.portable.numbers import narrow
from paddle_fp4.paddle_api.amp import has_grad, linear_dtypes
from paddle_fp4.paddle_api.fleet import fleet_group
from paddle_fp4.paddle_api.gradients import accumulated_gradient, adds_in_place
from paddle_fp4.paddle_api.kernels import reshape
from paddle_fp4.paddle_api.spread import spread_of
from paddle_fp4.paddle_api.tensors import on_one_device


class LinearParams(NamedTuple):
    """A linear's weight, bias and scaling state for one call."""

    config: LayerConfig
    weight: Tensor | FlatTree  # a FlatTree if it is frozen
    shape: list[int]  # the weight's: [in, out], or [experts, in, out]
    bias: Tensor | None = None
    state: Any = None  # a ScalingState, if the recipe keeps one
    training: bool = True  # the state advances only in training
    fused_add: bool = False  # fleet asks for the weight's gradient to be added inside its GEMM


def as_mlp(
    linears: Sequence[LinearParams], activation: str, checkpoint_lvl: int, save_fp8: bool
) -> list[LinearParams]:
    """Make the last linear read the activation of the others' outputs, instead of their input."""
    *firsts, last = linears
    config = last.config.replace(activation=activation, checkpoint_lvl=checkpoint_lvl, save_fp8=save_fp8)
    # Built directly, because `_replace` would take twice as long at every call.
    last = LinearParams(config, last.weight, last.shape, last.bias, last.state, last.training, last.fused_add)
    return [*firsts, last]


def apply_linears(
    linears: Sequence[LinearParams],
    x: Matrix,
    tokens_per_expert: Any = None,
    *,
    return_residual: bool = False,
    name: str = "weight",
) -> Sequence[Tensor]:
    """Return each linear's output for `x`, or the one output of linears from `as_mlp`.

    Stacks of experts need `tokens_per_expert`, and may take an `x` that is quantized already. With
    `return_residual` the last result is `x`, whose gradient is added inside a GEMM. Errors call the first
    weight `name`.
    """
    first, last, caller_x = linears[0], linears[-1], x
    config, weight = first.config, first.weight
    if isinstance(weight, FlatTree):
        weight = weight.tensors[0]  # any of a frozen weight's tensors tells its device

    has_experts = len(first.shape) == 3
    dtype, shape = check_float("x", x, quantized=has_experts), list(x.shape)
    counts, packed = None, None
    if has_experts:
        counts = expert_counts(x, tokens_per_expert, first.shape)
        x, packed = experts_input(x, weight, config.recipe)
    else:
        check_sizes(shape, first.shape, ("x", name))
        if config.group is not None:
            config.layout.output_rows(shape, config.ranks)  # raises before any collective starts
        if not on_one_device(x, weight):
            x = to_weights_device(x, weight, name)

    sums_ranks = last.config.layout.forward.startswith("matmul_")
    dtype, output_dtype = linear_dtypes(last.bias, sums_ranks) or (dtype, dtype)
    tensors = [x]
    if has_grad():
        needs = _needs(linears, x)
        differentiable = any(map(any, needs))
        for linear in linears:
            tensors += linear.weight, linear.bias
    else:
        needs, differentiable = [NO_GRADIENTS] * len(linears), False
    has_residual = return_residual and needs[0].input
    call = _LinearsCall(ops_for(weight), linears, needs, dtype, shape, has_residual, counts, packed)
    outputs = run_call(call, tensors, differentiable)

    if not return_residual and output_dtype == dtype:
        return outputs
    outputs = list(outputs)
    residual = outputs.pop() if has_residual else caller_x
    if output_dtype != dtype:
        outputs = [y.astype(output_dtype) for y in outputs]
    return [*outputs, residual] if return_residual else outputs


def _needs(linears: Sequence[LinearParams], x: Tensor | None) -> list[Needs]:
    needs: list[Needs] = []
    needs_input = x is not None and not x.stop_gradient
    for linear in linears:
        if linear.config.activation:  # an MLP's last linear passes the gradient on to those before it
            needs_input = any(map(any, needs))
        needs_weight = isinstance(linear.weight, Tensor) and not linear.weight.stop_gradient
        needs_bias = linear.bias is not None and not linear.bias.stop_gradient
        needs.append(_shared_needs(needs_input, needs_weight, needs_bias))
    return needs


_shared_needs = cache(Needs)  # a lookup takes less time than a named tuple's constructor


class _LinearsCall(AutogradCall):
    """Turns the layers' tensors and state into the arguments of `passes.forward` and `passes.backward`."""

    saves_flat_tree = True

    def __init__(
        self,
        ops: Ops,
        linears: Sequence[LinearParams],
        needs: Sequence[Needs],
        dtype: str,
        input_shape: list[int],
        has_residual: bool,
        counts: list[int] | None,
        packed: PackedRows | None,
    ) -> None:
        self.ops = ops
        self.linears = linears
        self.needs = needs
        self.dtype = dtype
        self.input_shape = input_shape
        self.has_residual = has_residual
        self.counts = counts
        self.packed = packed  # the input, if it is quantized already; `x` then only receives its gradient
        self.adds_in_place: list[bool] = []

    def forward(self, x: Tensor, *_parameters: Any) -> tuple[Sequence[Tensor], FlatTree]:
        """The weights and biases are arguments only so that autograd gives them their gradients."""
        ops, linears, shape, first = self.ops, self.linears, self.input_shape, self.linears[0]
        arguments, advances = [], []
        for linear, needs in zip(linears, self.needs, strict=True):
            config, weight = linear.config, linear.weight
            # Linears that share an input use the first one's history, and each keeps a copy of the result.
            if linear is first or config.activation:
                history, advance = (None, False) if linear.state is None else _input_history(linear)
            advances.append(advance)
            self.adds_in_place.append(needs.weight and adds_in_place(weight, linear.fused_add))
            weight = reused_weight(ops, config, weight, self.dtype)
            communicator = None if config.group is None else self._comm(config)
            arguments.append(ForwardArgs(config, weight, linear.bias, needs, history, communicator))

        rows = self.packed or (x if len(shape) == 2 else _as_rows(x, shape))
        self.packed = None  # the call outlives backward, so it must not hold the input
        result = passes.forward(ops, rows, arguments, self.dtype, self.counts)

        if True in advances:
            for linear, history, advance in zip(linears, result.histories, advances, strict=True):
                if advance:
                    linear.state.input.advance(history)
        outputs = result.outputs
        if len(shape) != 2:
            is_mlp = linears[-1].config.activation
            leading = shape[:-1] if is_mlp else first.config.layout.output_rows(shape, first.config.ranks)
            outputs = tuple([reshape(y, [*leading, y.shape[1]]) for y in outputs])
        return (*outputs, passed_through(x)) if self.has_residual else outputs, result.saved

    def backward(self, saved: FlatTree, *grads: Tensor) -> list[Tensor | None]:
        linears, is_matrix = self.linears, len(self.input_shape) == 2
        grad_outputs: list[Any] = list(grads) if is_matrix else [_as_rows(grad, grad.shape) for grad in grads]
        grad_residual = grad_outputs.pop() if self.has_residual else None
        if linears[-1].config.activation:
            grad_outputs = [None] * (len(linears) - 1) + grad_outputs

        arguments = []
        inputs = zip(linears, grad_outputs, self.needs, self.adds_in_place, strict=True)
        for linear, grad, needs, in_place in inputs:
            history = noise = None
            if linear.state is not None:
                history, seed = linear.state.for_gradient()
                noise = None if seed is None else Noise(seed, _rounding_salt(linear.config))
            main_grad = accumulated_gradient(linear.weight) if in_place else None
            config = linear.config
            communicator = None if config.group is None else self._comm(config)
            arguments.append(BackwardArgs(config, grad, needs, history, noise, main_grad, communicator))

        result = passes.backward(self.ops, saved, arguments, grad_residual, self.counts)

        grad_input = result.grad_input
        gradients = [grad_input if is_matrix or grad_input is None else reshape(grad_input, self.input_shape)]
        per_linear = zip(linears, result.grad_weights, result.grad_biases, result.histories, strict=True)
        for linear, grad_weight, grad_bias, history in per_linear:
            if history is not None and linear.training:
                linear.state.gradient.advance(history)
            if self.counts and grad_weight is not None and (spread := spread_of(linear.weight)):
                spread.average(grad_weight)
            if grad_bias is not None and linear.bias is not None and linear.bias.dtype is not paddle.float32:
                grad_bias = narrow(grad_bias, linear.bias.dtype)
            gradients += grad_weight, grad_bias
        self.linears = ()  # a weight that a hook computed is an activation, and has to be freed
        return gradients

    def _comm(self, config: LayerConfig) -> Comm:
        communicator = connect(config)
        communicator.context.timeout = config.timeout
        communicator.context.tokens = self.input_shape[:-1]
        return communicator


@lru_cache(maxsize=1024)
def connect(config: LayerConfig) -> Comm:
    """Return a parallel layer's communicator. The first call checks that the ranks' configs agree."""
    signature = f"{config.recipe!r}, regather={config.regather}"
    return comm.connect(
        config.group,
        config.backend,
        signature,
        wire=config.wire,
        is_quantized=config.recipe.name != "off",
        prefer_mc2=config.prefer_mc2,
        timeout=config.timeout,
    )


def _input_history(linear: LinearParams) -> tuple[Tensor | None, bool]:
    """Return the amax history of the linear's input, and whether this call should advance it."""
    if linear.state.input is None:
        return None, False
    history, is_recomputed = linear.state.input.for_forward()
    return history, linear.training and not is_recomputed


def _rounding_salt(config: LayerConfig) -> int:
    """Give each rank other random bits. The lowest bit is left to tell a gradient's two casts apart."""
    # Tensor-parallel ranks each update their own copy of a plain layer. They must round alike, or the copies
    # drift apart.
    replicas = fleet_group() if config.layout == PLAIN else None
    return 2 * int(paddle.distributed.get_rank() if replicas is None else replicas.ranks[0])


def _as_rows(x: Tensor, shape: Sequence[int]) -> Tensor:
    return reshape(x, [math.prod(shape[:-1]), shape[-1]])
