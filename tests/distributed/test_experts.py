"""Experts spread over ranks, on gloo and on the simulated device."""

from functools import partial

import numpy as np
import paddle
import pytest
from paddle import distributed

import paddle_fp4 as fp4
from harness import device, launcher
from tests.reference import relative_error
from tests.tensors import array, normal, run_backward, tensor

WIDTH, HIDDEN, EXPERTS = 112, 104, 4
# Each source's tokens for each expert. In the second, one rank sends nothing and gets nothing.
ROUTES = [[[5, 0, 9, 2], [1, 0, 0, 20]], [[3, 4, 0, 0], [0, 0, 0, 0]]]
CALLS = {"gloo": launcher.call, **{path: partial(device.call, kernels=path) for path in device.KERNELS}}


class Mixture(paddle.nn.Layer):
    def __init__(self, recipe, group=None, replicas=None):
        super().__init__()
        self.group, self.gain = group, self.create_parameter([WIDTH])
        spread = {"expert_group": group, "replica_group": replicas}
        self.experts = fp4.GroupedMLP(EXPERTS, WIDTH, HIDDEN, activation="swiglu", recipe=recipe, **spread)
        self.gain.set_value(normal(WIDTH))
        for weight in self.experts.parameters():
            whole = normal(EXPERTS, *weight.shape[1:]) / 8
            weight.set_value(np.split(whole, group.nranks)[group.rank] if group else whole)

    def forward(self, x, routes, pack=lambda x: x):
        by_rank = np.reshape(routes, [len(routes), len(routes), -1])
        sent, received = by_rank[self.group.rank], by_rank[:, self.group.rank]
        rows = fp4.all_to_all(pack(x * self.gain), sent, paddle.to_tensor(received), self.group)
        return fp4.all_to_all(self.experts(rows, received.sum(0)), sent, received, self.group, reverse=True)


def tokens(routes, rank):
    return [normal(sum(routes[rank]), WIDTH, seed=2 * rank + part) for part in (0, 1)]


def in_one_process(recipe, routes):
    """Each rank's output and input gradient, and the gradients of the ranks' mean loss."""
    model, ranks = Mixture(recipe), range(len(routes))
    x, grad = (np.concatenate(parts) for parts in zip(*(tokens(routes, rank) for rank in ranks), strict=True))
    order = np.argsort(np.concatenate([np.repeat(range(EXPERTS), own) for own in routes]), kind="stable")
    x = tensor(x[order], grad=True)
    y = model.experts(x * model.gain, np.sum(routes, 0))
    run_backward(y, grad[order])
    rows = [np.split(array(t)[np.argsort(order)], np.cumsum(np.sum(routes, 1))[:-1]) for t in (y, x.grad)]
    return list(zip(*rows, strict=True)), [array(p.grad) / len(routes) for p in model.parameters()]


def _steps(recipe, packed, all_routes):
    fp4.enable_cpu_fleet()  # Without it, Paddle's gloo groups mix up their addresses.
    distributed.init_parallel_env()
    rank, ranks = distributed.get_rank(), distributed.get_world_size()
    pairs = [distributed.new_group([first, first + 1]) for first in range(0, ranks, 2)]
    replicas = [distributed.new_group([first, first + 2]) for first in range(ranks - 2)] or [None, None]
    model, results = paddle.DataParallel(Mixture(recipe, pairs[rank // 2], replicas[rank % 2])), []
    for routes in all_routes:
        x, grad = tokens(routes, rank)
        x, pack = tensor(x, grad=True), partial(fp4.quantize, clip=0.99) if packed else lambda x: x
        y = model(x, routes[rank // 2 * 2 :][:2], pack)
        run_backward(y, grad)
        results.append([array(t) for t in (y, x.grad, *(p.grad for p in model.parameters()))])
        model.clear_gradients()
    return results


def assert_as_one_process(call, recipe, packed, all_routes):
    for rank, results in enumerate(call(_steps, recipe, packed, all_routes, nproc=len(all_routes[0]))):
        for routes, found in zip(all_routes, results, strict=True):
            rows, (gain, *weights) = in_one_process(recipe, routes)
            wanted = [*rows[rank], gain, *(np.split(weight, 2)[rank % 2] for weight in weights)]
            for got, part in zip(found, wanted, strict=True):
                assert got.shape == part.shape
                assert relative_error(got, part) < 1e-5 if part.any() else not got.any()


@pytest.mark.parametrize("where", CALLS)
@pytest.mark.parametrize(("recipe", "packed"), [("off", False), ("fp4", True)])
def test_two_ranks_equal_one_process(where, recipe, packed):
    assert_as_one_process(CALLS[where], recipe, packed, ROUTES)


def test_replicas_add_up_their_experts_gradients():
    assert_as_one_process(launcher.call, "off", False, [ROUTES[0] + ROUTES[0][::-1]])


def _sent_packed():
    fp4.enable_cpu_fleet()
    distributed.init_parallel_env()
    rank, group = distributed.get_rank(), distributed.new_group([0, 1])
    sent, moved = np.array([[1, 3], [2, 0]]), []
    for options in ({"clip": 0.99}, {"format": "e4m3"}, {"format": "mxfp4"}, {"format": "nvfp4"}):
        packed = fp4.quantize(tensor(normal(sent[rank].sum(), 128, seed=rank) * 1000**rank), **options)
        both = packed, packed.dequantize()
        arrived, values = (fp4.all_to_all(x, sent[rank], sent[:, rank], group) for x in both)
        moved.append((array(arrived.dequantize()), array(values)))
    with pytest.raises(fp4.CommError, match="Rank 0 of the group sends 3 rows to rank 1, which expects 4"):
        fp4.all_to_all(values[:1].tile([sent[rank].sum(), 1]), sent[rank], sent[:, rank] + [rank, 0], group)
    return moved


def test_each_format_arrives_with_its_values_and_a_mismatch_is_named():
    for moved in launcher.call(_sent_packed, nproc=2):
        for packed, values in moved:
            np.testing.assert_array_equal(packed, values)


def test_one_process():
    x = paddle.ones([5, 8])
    assert fp4.all_to_all(x, [5], [5]) is x
    for sent, received, message in [
        ([4], [4], r"send_counts=\[4\] adds up to 4, and x has 5 rows"),
        ([2, 3], [2, 3], r"must both be \[1\]"),
        ([5], [4], "must equal recv_counts"),
    ]:
        with pytest.raises(ValueError, match=message):
            fp4.all_to_all(x, sent, received)
