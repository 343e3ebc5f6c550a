"""On mp 2 x dp 2: stock fleet layers and collectives against the same sums done in one process."""

import numpy as np
import paddle
import paddle.distributed as dist
from paddle.distributed import fleet
from paddle.distributed.fleet import meta_parallel
from paddle.distributed.fleet.utils import sequence_parallel_utils as sp

from paddle_fp4 import enable_cpu_fleet

rng = np.random.default_rng(0)


def random(*shape):
    return paddle.to_tensor(rng.standard_normal(shape).astype("float32"), stop_gradient=False)


def assert_close(actual, expected):
    assert actual.shape == expected.shape, (actual.shape, expected.shape)
    np.testing.assert_allclose(actual.numpy(), expected.numpy(), rtol=1e-5, atol=1e-5)


def check_groups_hold_their_own_ranks():
    for ranks in ([0, 3], [1, 2], [1, 2, 3], [2, 3]):
        group = dist.new_group(ranks)
        if dist.get_rank() in ranks:
            total = paddle.to_tensor([10.0 ** dist.get_rank()])
            dist.all_reduce(total, group=group)
            assert total.item() == sum(10**rank for rank in ranks)


def check_reductions(group):
    half = paddle.full([3], 1.5 + group.rank, "float16")
    dist.all_reduce(half, group=group)
    assert half.numpy().tolist() == [4, 4, 4]

    mean = paddle.full([2], 1.0 + group.rank)
    dist.stream.all_reduce(mean, dist.ReduceOp.AVG, group, use_calc_stream=True)
    assert mean.tolist() == [1.5, 1.5]

    strided = (paddle.arange(6.0).reshape([2, 3]) * (1 + group.rank)).T
    dist.all_reduce(strided, group=group)
    assert strided.tolist() == [[0, 9], [3, 12], [6, 15]]

    whole = paddle.arange(4.0) * (1 + group.rank)
    for source in (whole, whole.split(2)):
        buffer = paddle.zeros([3])
        dist.stream.reduce_scatter(buffer._slice(1, 3), source, group=group)
        assert buffer.tolist() == [[0, 0, 3], [0, 6, 9]][group.rank]
    assert whole.tolist() == [i * (1 + group.rank) for i in range(4)]


def load_shard(layer, whole, axis, group):
    layer.weight.set_value(whole.detach().split(2, axis)[group.rank])
    return layer


def check_tensor_parallel_model(group):
    weights, axes = [random(8, 4), random(4, 6), random(6, 4), random(4, 8)], [0, 1, 0, 1]
    ids, labels = paddle.to_tensor([[0, 5, 7]]), paddle.to_tensor([[6, -100, 1]])
    logits = paddle.nn.functional.embedding(ids, weights[0]) @ weights[1] @ weights[2] @ weights[3]
    expected = paddle.nn.functional.cross_entropy(logits, labels, reduction="none")
    expected.sum().backward()

    layers = [
        meta_parallel.VocabParallelEmbedding(8, 4),
        meta_parallel.ColumnParallelLinear(4, 6, has_bias=False, gather_output=True),
        meta_parallel.RowParallelLinear(6, 4, has_bias=False, input_is_parallel=False),
        meta_parallel.ColumnParallelLinear(4, 8, has_bias=False, gather_output=False),
    ]
    for layer, whole, axis in zip(layers, weights, axes, strict=True):
        load_shard(layer, whole, axis, group)
    model = fleet.distributed_model(paddle.nn.Sequential(*layers))
    # The second rank's input must be replaced by the first's.
    logits = model(ids.clone() if group.rank == 0 else paddle.zeros_like(ids))
    loss = meta_parallel.ParallelCrossEntropy()(logits, labels)
    loss.sum().backward()
    assert_close(loss.flatten(), expected.flatten())
    for layer, whole, axis in zip(layers, weights, axes, strict=True):
        assert_close(layer.weight.grad, whole.grad.split(2, axis)[group.rank])


def check_sequence_parallel_pair(group):
    x, up, down = random(4, 3), random(3, 6), random(6, 3)
    expected = x @ up @ down
    expected.square().sum().backward()

    column = load_shard(sp.ColumnSequenceParallelLinear(3, 6, gather_output=False), up, 1, group)
    row = load_shard(
        sp.RowSequenceParallelLinear(6, 3, has_bias=False, input_is_parallel=True), down, 0, group
    )
    same_x = paddle.to_tensor(x.numpy(), stop_gradient=False)
    y = sp.GatherOp.apply(row(column(sp.ScatterOp.apply(same_x))))
    y.square().sum().backward()
    assert_close(y, expected)
    assert_close(same_x.grad, x.grad)
    assert_close(row.weight.grad, down.grad.split(2, 0)[group.rank])


enable_cpu_fleet()
patched = dist.collective._new_process_group_impl
enable_cpu_fleet()
assert dist.collective._new_process_group_impl is patched

strategy = fleet.DistributedStrategy()
strategy.hybrid_configs = {"mp_degree": 2, "dp_degree": 2, "pp_degree": 1}
fleet.init(is_collective=True, strategy=strategy)
mp_group = fleet.get_hybrid_communicate_group().get_model_parallel_group()
check_groups_hold_their_own_ranks()
check_reductions(mp_group)
check_tensor_parallel_model(mp_group)
check_sequence_parallel_pair(mp_group)
dist.barrier()
print("all checks passed")
