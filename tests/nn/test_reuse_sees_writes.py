"""Inside `reuse_weights`, each way of changing a weight is followed by the new weight."""

import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import paddle
import pytest
from numpy.testing import assert_array_equal
from paddle import assign
from paddle import distributed as dist
from paddle.distributed.fleet.utils.mix_precision_utils import MixPrecisionLayer, MixPrecisionOptimizer
from paddle.nn import initializer

import paddle_fp4 as fp4
from harness import launcher
from paddle_fp4.core import passes
from tests.tensors import array, normal, tensor

X, NEW = normal(8, 32), normal(32, 32)


def replace_data_twice(layer):
    """The second tensor may get the memory that the weight had at first."""
    for factor in (1, 2):
        layer.weight.data = tensor(factor * NEW)


def load_checkpoint(layer):
    with tempfile.TemporaryDirectory() as folder:
        dist.save_state_dict({"weight": tensor(NEW)}, folder)
        dist.load_state_dict(layer.sharded_state_dict(), folder)


WRITES = {
    "set_value of an array": lambda layer: layer.weight.set_value(NEW),
    "set_value of a tensor": lambda layer: layer.weight.set_value(tensor(NEW)),
    "copy_": lambda layer: layer.weight.copy_(tensor(NEW), True),
    "copy_ into data": lambda layer: layer.weight.data.copy_(tensor(NEW), True),
    "copy_ into rows": lambda layer: layer.weight[4:8].copy_(tensor(NEW[:4]), True),
    "assign of a tensor": lambda layer: assign(tensor(NEW), layer.weight),
    "assign of an array": lambda layer: assign(NEW, output=layer.weight),
    "in-place op": lambda layer: layer.weight.add_(tensor(NEW)),
    "in-place op on a view": lambda layer: layer.weight.detach().T.scale_(3),
    "exponential_": lambda layer: layer.weight.exponential_(),
    "indexing": lambda layer: layer.weight.__setitem__(0, 1.0),
    "new data": replace_data_twice,
    "get_tensor": lambda layer: layer.weight.get_tensor().set(NEW, paddle.CPUPlace()),
    "constant initializer": lambda layer: initializer.Constant(0.5)(layer.weight),
    "random initializer": lambda layer: initializer.Normal()(layer.weight),
    "set_state_dict": lambda layer: layer.set_state_dict({"weight": NEW}),
    "distributed checkpoint": load_checkpoint,
}


def linear():
    return fp4.Linear(32, 32, bias_attr=False, recipe="fp4")


def assert_seen(layer, change):
    with fp4.reuse_weights():
        before = layer(tensor(X))
        before.square().mean().backward()
        change()
        inside = array(layer(tensor(X)))
    assert_array_equal(inside, array(layer(tensor(X))))
    assert (inside != array(before)).any()


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write(write):
    layer = linear()
    assert_seen(layer, paddle.no_grad()(lambda: write(layer)))


@pytest.mark.parametrize("name", ["SGD", "Momentum", "Adam", "AdamW", "Lamb", "RMSProp", "ours"])
@pytest.mark.parametrize("call", ["step", "minimize", "mixed precision"])
def test_a_step(name, call):
    layer, kind = linear(), fp4.AdamW if name == "ours" else getattr(paddle.optimizer, name)
    optimizer = kind(0.1, parameters=layer.parameters())
    if call == "mixed precision":
        MixPrecisionLayer(layer, "bfloat16")
        optimizer = MixPrecisionOptimizer(optimizer)
    assert_seen(
        layer, lambda: optimizer.minimize(paddle.ones([])) if call == "minimize" else optimizer.step()
    )


def test_a_step_of_a_class_that_is_defined_inside_the_scope():
    layer = linear()

    @paddle.no_grad()
    def step():
        class Own(paddle.optimizer.Optimizer):
            def step(self):
                paddle._C_ops.sgd_(layer.weight, paddle.ones([1]), layer.weight.grad, None, False)

        Own(0.1, layer.parameters()).step()

    assert_seen(layer, step)


def test_another_threads_step_and_other_writes_cost_only_their_own_copies(monkeypatch):
    made, prepare = [], passes.prepare

    def record(ops, config, weight, *args):
        made.append(weight.name)
        return prepare(ops, config, weight, *args)

    monkeypatch.setattr(passes, "prepare", record)
    stepped, untouched = linear(), linear()
    optimizer = paddle.optimizer.SGD(1.0, stepped.parameters())

    def change():
        untouched(tensor(X))
        with ThreadPoolExecutor() as thread:
            thread.submit(optimizer.step).result()
        paddle.zeros([32, 32]).set_value(NEW)
        untouched(tensor(X))

    assert_seen(stepped, change)
    assert made == [stepped.weight.name, untouched.weight.name, stepped.weight.name]


def test_a_write_into_a_stack_of_experts():
    layer, x = fp4.GroupedLinear(2, 32, 32), tensor(X)
    with fp4.reuse_weights():
        before = array(layer(x, [3, 5]))
        layer.weight.set_value(2 * layer.weight)
        assert_array_equal(array(layer(x, [3, 5])), 2 * before)


def collectives_and_sharded_steps():
    fp4.enable_cpu_fleet()
    strategy = dist.fleet.DistributedStrategy()
    strategy.hybrid_configs = {"sharding_degree": 2, "dp_degree": 1}
    dist.fleet.init(is_collective=True, strategy=strategy)
    layer = linear()
    assert_seen(layer, lambda: dist.all_reduce(layer.weight))
    model = paddle.nn.Sequential(linear(), linear())
    optimizer = dist.fleet.distributed_optimizer(paddle.optimizer.AdamW(0.1, parameters=model.parameters()))
    assert_seen(model, optimizer.step)


def test_a_collective_and_a_step_that_fetches_other_ranks_weights():
    launcher.call(collectives_and_sharded_steps, nproc=2)


def wrapped_functions():
    """Before anything has entered a scope or built a SwiGLU."""
    loader = sys.modules["paddle.distributed.flex_checkpoint.dcp.load_state_dict"]

    def functions():
        return paddle.Tensor.set_value, paddle.optimizer.AdamW.step, loader.load_state_dict_impl

    stock = functions()
    fp4.MLP(32, 32)(tensor(X))
    unchanged = functions() == stock and "paddle_fp4" not in stock[0].__code__.co_filename
    with fp4.reuse_weights():
        return unchanged, functions()[0] is stock[0]


def test_paddle_is_left_as_it_is_until_a_scope_is_entered():
    assert launcher.call(wrapped_functions, nproc=1) == [(True, False)]
