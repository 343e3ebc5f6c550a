"""Fused MLPs and attention under sharding stage 3, which holds a weight only between its owner's hooks."""

import itertools

import numpy as np
import paddle
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from paddle.distributed import fleet
from paddle.distributed.fleet.utils import recompute
from paddle.distributed.sharding import group_sharded_parallel

import paddle_fp4 as fp4
from harness import device, launcher
from tests.reference import relative_error
from tests.tensors import array, normal, run_backward, tensor


class Calling(paddle.nn.Layer):
    def __init__(self, inner, call):
        super().__init__()
        self.inner, self.call = inner, call

    def forward(self, x):
        return self.call(self.inner, x)


def step(model, x, sharded, group=None):
    """Return the output and each gradient, read off a step of size 1: stage 3 keeps no whole gradient."""
    parameters = model.parameters()
    before = [array(parameter) for parameter in parameters]
    optimizer = paddle.optimizer.SGD(1.0, parameters=parameters)
    if sharded:
        model, optimizer, _ = group_sharded_parallel(model, optimizer, "p_g_os", group=group, segment_size=0)
        assert not any(parameter._is_initialized() for parameter in parameters)
    y = model(x)
    run_backward(y, normal(*y.shape))
    optimizer.step()
    if sharded:
        model.get_all_parameters()
    moves = [first - array(parameter) for first, parameter in zip(before, parameters, strict=True)]
    return [array(y), *([] if x.stop_gradient else [array(x.grad)]), *moves]


def mlp_steps(activation):
    def run(call, sharded=True):
        paddle.seed(0)
        mlp = fp4.MLP(16, 24, activation=activation, recipe="off")
        return step(Calling(mlp, call), tensor(normal(2, 3, 16), grad=True), sharded)

    def by_hand(mlp, x):
        hidden, functional = x @ mlp.fc1.weight + mlp.fc1.bias, paddle.nn.functional
        hidden = functional.swiglu(hidden) if activation == "swiglu" else functional.gelu(hidden, True)
        return hidden @ mlp.fc2.weight + mlp.fc2.bias

    paddle.distributed.init_parallel_env()
    return run(by_hand, False), run(lambda mlp, x: mlp(x)), run(lambda mlp, x: recompute(mlp, x))


@pytest.mark.parametrize("path", device.KERNELS)
@pytest.mark.parametrize("activation", ["gelu", "swiglu"])
def test_an_mlp_gathers_its_weights_and_can_be_recomputed(activation, path):
    for results in device.call(mlp_steps, activation, nproc=2, kernels=path):
        for expected, sharded, recomputed in zip(*results, strict=True):
            assert_allclose(sharded, expected, rtol=1e-5, atol=1e-5)
            assert_array_equal(recomputed, sharded)


def qwen2_errors(degree):
    from paddle_fp4.nn.fuse import unfuse
    from tests.nlp.ranks.fusion_checks import TOKENS, build

    def run(sequence, sharded):
        fleet.meta_parallel.model_parallel_random_seed(1)
        model = build("Qwen2", (degree, sequence))
        if not sharded:
            unfuse(model)
        tokens = paddle.to_tensor(np.random.default_rng(0).integers(32, size=[2, TOKENS]))
        wrapped = Calling(model, lambda model, x: model(x, use_cache=False, return_dict=True)[0])
        return step(
            wrapped, tokens, sharded, fleet.get_hybrid_communicate_group().get_sharding_parallel_group()
        )

    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {"dp_degree": 1, "sharding_degree": 2, "mp_degree": degree}
    fleet.init(is_collective=True, strategy=strategy)
    return [
        [*itertools.starmap(relative_error, zip(run(sequence, True), run(sequence, False), strict=True))]
        for sequence in (False, True)[:degree]
    ]


@pytest.mark.parametrize("path", device.KERNELS)
@pytest.mark.parametrize("degree", [1, 2])
def test_a_fused_qwen2_gives_the_unfused_gradients(degree, path):
    errors = device.call(qwen2_errors, degree, nproc=2 * degree, kernels=path, preload=launcher.PADDLENLP)
    assert np.max(errors) <= 1e-5, errors
