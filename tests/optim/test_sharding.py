"""Fleet's sharding on two simulated devices in bf16, with no Trainer."""

import numpy as np
import paddle
import pytest
from paddle import distributed as dist
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import LayerDesc, PipelineLayer, SharedLayerDesc
from paddle.distributed.fleet.utils.mix_precision_utils import MixPrecisionLayer, MixPrecisionOptimizer
from paddle.distributed.sharding import group_sharded_parallel

from harness import device
from paddle_fp4.cli.memory import bytes_per_parameter
from paddle_fp4.optim import AdamW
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


class Neck(paddle.nn.Sequential):
    def __init__(self, width):
        super().__init__(*(paddle.nn.Linear(*shape, bias_attr=False) for shape in ((96, width), (width, 96))))


def runs_with_a_shared_weight(folder):
    """The stages' other weights differ in size, so they cut the shared one at different places."""
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {"pp_degree": 2, "sharding_degree": 2, "dp_degree": 1}
    strategy.hybrid_configs["sharding_configs"].split_param = True
    strategy.pipeline_configs = {"accumulate_steps": 2, "micro_batch_size": 4}
    fleet.init(is_collective=True, strategy=strategy)

    def run(steps, saved=None):
        paddle.seed(0)
        ends = [
            SharedLayerDesc("tied", paddle.nn.Linear, None, "weight", 96, 96, bias_attr=False)
            for _ in range(2)
        ]
        with paddle.utils.unique_name.guard():
            layers = PipelineLayer(
                [ends[0], LayerDesc(Neck, 56), LayerDesc(Neck, 48), ends[1]],
                topology=fleet.get_hybrid_communicate_group().topology(),
                loss_fn=lambda y, target: (y.astype("float32") - target).square().mean(),
            )
        paddle.amp.decorate(layers, level="O2", dtype="bfloat16")
        MixPrecisionLayer(layers, "bfloat16")
        model = fleet.distributed_model(layers)
        inner = AdamW(1e-4, parameters=layers.parameters())
        optimizer = fleet.distributed_optimizer(MixPrecisionOptimizer(inner))
        if saved:
            layers.set_state_dict(paddle.load(f"{saved}.pdparams"))
            optimizer.set_state_dict(paddle.load(f"{saved}.pdopt"))
        for step in steps:
            batch = [tensor(normal(8, 96, seed=step), "bfloat16"), tensor(normal(8, 96, seed=50 + step))]
            model.train_batch(batch, optimizer)
            if step == 2:
                paddle.save(layers.state_dict(), f"{own}.pdparams")
                paddle.save(optimizer.state_dict(), f"{own}.pdopt")
        shared = layers.shared_layers["tied"].weight
        packed = {name: moments.packed for name, moments in inner._store.states.items()}
        assert all(is_packed == (name != shared.name) for name, is_packed in packed.items())
        return array(shared), [array(weight) for weight in layers.parameters()], any(packed.values())

    own = f"{folder}/{dist.get_rank()}"
    unbroken = run(range(6))
    np.testing.assert_equal(run(range(3, 6), saved=own), unbroken)
    return unbroken[0], unbroken[2]


def test_a_weight_that_stages_share_stays_one_weight_under_split_param_and_resumes_exactly(tmp_path):
    copies, packs_others = zip(
        *device.call(runs_with_a_shared_weight, str(tmp_path), nproc=4, kernels="native"), strict=True
    )
    assert any(packs_others)
    for other in copies[1:]:
        np.testing.assert_array_equal(other, copies[0])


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


def keys_under_stage_2():
    dist.init_parallel_env()

    def keys(cls):
        with paddle.utils.unique_name.guard():
            model, optimizer = build(cls, [(128, 128)] * 2, bias=False)
            model = paddle.nn.Sequential(*model)
            wrapped, optimizer, _ = group_sharded_parallel(model, optimizer, "os_g")
            wrapped(paddle.ones([2, 128], "bfloat16")).sum().backward()
            optimizer.step()
        return sorted(optimizer.sharded_state_dict(model.sharded_state_dict()))

    return keys(AdamW), keys(STOCK)


def test_stage_2s_wrapper_gives_the_stock_form():
    for ours, stock in device.call(keys_under_stage_2, nproc=2, kernels="native"):
        assert ours == stock != []
