import gc

import numpy as np
import paddle
import pytest
from paddle.distributed.fleet.utils import recompute

import paddle_fp4 as fp4
from paddle_fp4.cli.memory import measure_kept

ROWS, WIDTH = 64, 256
MATRIX = 4 * ROWS * WIDTH


class Block(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = (paddle.nn.Linear(WIDTH, WIDTH, bias_attr=False) for _ in range(3))

    def forward(self, x):
        return self.down(self.gate(x).exp() * self.up(x))


def new_input():
    x = paddle.randn([ROWS, WIDTH])
    x.stop_gradient = False
    return x


def allocated():
    gc.collect()
    return paddle.base.core.host_memory_stat_current_value("Allocated", 0)


def test_a_shared_input_counts_once_and_weights_not_at_all():
    block, x = Block(), new_input()
    # x, the exponential, up's output and their product.
    assert measure_kept(block, lambda: block(x))[1] == 4 * MATRIX


def test_a_view_counts_as_its_whole_storage_and_a_dropped_branch_as_nothing():
    x = new_input()

    def forward():
        (x + 1).exp()
        return x[1:2] * x[5:6]

    assert measure_kept(paddle.nn.Layer(), forward)[1] == MATRIX


@pytest.mark.parametrize("reentrant", [True, False])
def test_recomputed_blocks_keep_only_their_inputs(reentrant):
    blocks, x = paddle.nn.LayerList([Block(), Block(), Block()]), new_input()

    def forward():
        y = recompute(blocks[0], x, use_reentrant=reentrant)
        return blocks[2](recompute(blocks[1], y, use_reentrant=reentrant))

    y, kept = measure_kept(blocks, forward)
    assert kept == (1 + 1 + 4) * MATRIX
    y.sum().backward()
    assert blocks[0].gate.weight.grad is not None


@pytest.mark.parametrize("recipe", ["off", "fp4", "nvfp4"])
def test_the_count_is_what_the_allocator_frees_with_the_graph(recipe):
    block = Block()
    fp4.convert(block, recipe, skip=["up"])
    y, kept = measure_kept(block, lambda: block(new_input()))
    before = allocated() - MATRIX
    del y
    assert kept == before - allocated() > 2 * MATRIX


def test_measuring_leaves_the_gradients_alone():
    block, x = Block(), new_input()
    fp4.convert(block, "fp4", skip=["up"])
    gradients = []
    for y in (block(x), measure_kept(block, lambda: block(x))[0]):
        y.sum().backward()
        gradients.append([t.grad.numpy() for t in (x, *block.parameters())])
        block.clear_gradients()
        x.clear_gradient()
    for plain, measured in zip(*gradients, strict=True):
        np.testing.assert_array_equal(measured, plain)
