"""Fleet's sharding on two simulated devices in bf16, with no Trainer."""

import numpy as np
import paddle
import pytest
from paddle import distributed as dist
from paddle.distributed import fleet
from paddle.distributed.fleet.utils.mix_precision_utils import MixPrecisionLayer, MixPrecisionOptimizer
from paddle.distributed.sharding import group_sharded_parallel

from harness import device
from paddle_fp4.optim import AdamW
from paddle_fp4.optim.footprint import bytes_per_parameter
from tests.optim.common import relative_error
from tests.tensors import array, normal, run_backward, tensor

STOCK = paddle.optimizer.AdamW
# Sharding pads both matrices, and cuts the second in the middle of a row.
SHAPES = ((67, 65), (65, 203))


def build(cls, shapes=SHAPES, bias=None):
    model = paddle.nn.LayerList(paddle.nn.Linear(*shape, bias_attr=bias) for shape in shapes)
    for layer in model:
        layer.weight.set_value(normal(*layer.weight.shape) / 50)
    clip = paddle.nn.ClipGradByGlobalNorm(100.0)
    # Against so large an epsilon, an update shows the size of the clipped gradient.
    optimizer = cls(0.1, epsilon=1.0, parameters=model.parameters(), grad_clip=clip, multi_precision=True)
    paddle.amp.decorate(model, level="O2", dtype="bfloat16")
    MixPrecisionLayer(model, "bfloat16")
    return model, MixPrecisionOptimizer(optimizer)


def train(model, optimizer, steps):
    """Every rank has the same data, so the number of ranks changes nothing. Return the weights' moves."""
    before = [array(weight) for weight in model.parameters()]
    for step in steps:
        for layer in model:
            rows, columns = layer.weight.shape
            run_backward(layer(tensor(normal(8, rows, seed=step), "bfloat16")), normal(8, columns, seed=step))
        optimizer.step()
        optimizer.clear_grad()
    return [array(weight) - old for weight, old in zip(model.parameters(), before, strict=True)]


def assert_near(moves, wanted):
    for got, expected in zip(moves, wanted, strict=True):
        assert relative_error(got, expected) < 0.08


def split_param_runs(folder):
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {"sharding_degree": 2, "dp_degree": 1}
    strategy.hybrid_configs["sharding_configs"].split_param = True
    fleet.init(is_collective=True, strategy=strategy)

    def run(cls, split, save=None, load=None):
        with paddle.utils.unique_name.guard():
            model, optimizer = build(cls)
            optimizer = fleet.distributed_optimizer(optimizer) if split else optimizer
            first = train(model, optimizer, [99] if load else range(3))
            if save or load:
                state = model.sharded_state_dict() | optimizer.sharded_state_dict(model.sharded_state_dict())
                (dist.load_state_dict if load else dist.save_state_dict)(state, f"{folder}/{save or load}")
            return first, train(model, optimizer, [3, 4]), bytes_per_parameter(model.parameters(), optimizer)

    stock, ours = run(STOCK, True, save="stock"), run(AdamW, True, save="ours")
    assert_near(ours[0] + ours[1], stock[0] + stock[1])
    # The weight and `main_grad` are whole on each rank, and the state is halved.
    assert stock[2] == pytest.approx(6 + 12 / 2, abs=0.3) and ours[2] == pytest.approx(6 + 3.03 / 2, abs=0.2)
    np.testing.assert_equal(run(AdamW, True, load="ours")[1], ours[1])
    assert_near(run(AdamW, True, load="stock")[1], stock[1])
    assert_near(run(STOCK, True, load="ours")[1], ours[1])
    assert_near(run(AdamW, False, load="ours")[1], ours[1])
    return ours[1]


@pytest.mark.parametrize("kernels", device.KERNELS)
def test_split_param_follows_stock_and_its_checkpoint_suits_either_optimizer_and_layout(kernels, tmp_path):
    np.testing.assert_equal(*device.call(split_param_runs, str(tmp_path), nproc=2, kernels=kernels))


def footprints():
    dist.init_parallel_env()

    def measure(cls, level, **options):
        model, optimizer = build(cls, [(128, 128)] * 2, bias=False)
        model = paddle.nn.Sequential(*model)
        wrapped, optimizer, _ = group_sharded_parallel(model, optimizer, level, **options)
        wrapped(paddle.ones([2, 128], "bfloat16")).sum().backward()
        optimizer.step()
        optimizer.clear_grad()
        return bytes_per_parameter(model.parameters(), optimizer)

    stage_2 = [measure(cls, "os_g") for cls in (STOCK, AdamW)]
    return [*stage_2, measure(STOCK, "p_g_os", segment_size=1000), measure(STOCK, "p_g_os")]


def test_bytes_a_parameter_counts_only_this_ranks_share():
    # By default stage 3 leaves a weight of 2^20 values or fewer whole on every rank, with all its state.
    wanted = [2 + (4 + 12) / 2, 2 + (4 + 3.03) / 2, 18 / 2, 18]
    for measured in device.call(footprints, nproc=2, timeout=60):
        assert measured == pytest.approx(wanted, abs=0.01)
