"""What every backend must do. Each rank draws all inputs from one seed, and computes the result alone."""

import itertools
import os
import sys
import time
from dataclasses import dataclass

import numpy as np
import paddle
import pytest

import paddle_fp4 as fp4
from paddle_fp4 import comm
from paddle_fp4.comm.collective import Collective
from paddle_fp4.comm.peer import Peer
from paddle_fp4.comm.pipelined import Pipelined
from paddle_fp4.core.operand import as_operand
from paddle_fp4.ops.portable import decode_operand
from paddle_fp4.paddle_api.cpu_fleet import let_ranks_leave_in_any_order
from tests.distributed.ranks.common import (
    ROUNDING,
    array,
    assert_equal,
    assert_within,
    count_mc2_calls,
    on_a_device,
    run_checks,
    split_small_problems,
    tensor,
    using,
)

DTYPES = ("float32", "bfloat16", "float16")
# The arguments of `quantize` for x and for w. None leaves it plain.
OPERANDS = [
    ({"clip": 0.97}, {"granularity": "channel"}),
    ({"clip": 0.97, "compensate": False}, None),
    ({"format": "e1m2", "granularity": "tensor"}, {"format": "e1m2"}),
    ({"format": "e4m3", "granularity": "tensor"}, {"format": "e4m3", "granularity": "tensor"}),
    ({"format": "e5m2"}, {"format": "e4m3", "granularity": "channel"}),
    ({"format": "e4m3", "clip": 0.97}, {"granularity": "channel", "clip": 0.9}),
    ({"format": "mxfp4"}, {"format": "mxfp4"}),
    ({"format": "nvfp4"}, {"format": "nvfp4"}),
    (None, {"granularity": "channel"}),
]


@dataclass
class World:
    group: object
    size: int
    rank: int
    name: str
    backend: str  # the argument that selects `name`
    stress_calls: int

    def connect(self):
        return comm.connect(self.group, self.backend, "a test", prefer_mc2=self.name == "mc2")

    def gather(self, x, w, **options):
        return fp4.all_gather_matmul(x, w, self.group, backend=self.backend, **options)

    def scatter(self, x, w, **options):
        return fp4.matmul_reduce_scatter(x, w, self.group, backend=self.backend, **options)

    def reduce(self, x, w, **options):
        return fp4.matmul_all_reduce(x, w, self.group, backend=self.backend, **options)

    def own(self, rows):
        return np.split(rows, self.size)[self.rank]


def draw(world, seed, shape, dtype, options=None):
    """Return one tensor for each rank, each of another magnitude."""
    random = np.random.default_rng(seed)
    plain = [tensor(random.standard_normal(shape) * (1 + rank), dtype) for rank in range(world.size)]
    return plain if options is None else [fp4.quantize(x, **options) for x in plain]


def factor(x, is_weight=False):
    """Return the values that an unfused matmul multiplies."""
    if isinstance(x, paddle.Tensor):
        return array(x)
    values = array(decode_operand(as_operand(x, transpose=is_weight), "float32"))
    return values.T if is_weight else values


def assert_sum(world, got, pairs, bias, dtype, what, select=lambda rows: rows):
    """Allow what float32 accumulation can lose, and one rounding of each part, partial sum and result."""
    assert got.dtype == getattr(paddle, dtype), (what, got.dtype)
    parts = [a @ b for a, b in pairs]
    offset = 0 if bias is None else array(bias)
    is_mc2 = world.name == "mc2" and dtype != "float32"
    unit = ROUNDING["bfloat16" if is_mc2 else dtype]
    allowed = unit * ((len(parts) + 1) * sum(map(np.abs, parts)) + np.abs(offset)) + 2.0**-24
    # MC2 rounds its dequantized operands to bfloat16. Such errors add up like a random walk.
    allowed += sum(
        2.0**-21 * np.abs(a) @ np.abs(b) + is_mc2 * 4 * unit * np.sqrt(a**2 @ b**2) for a, b in pairs
    )
    assert_within(got, select(sum(parts) + offset), select(allowed), what)


def compare_all_three(world, lead, depth, cols, dtype, x_options=None, w_options=None):
    what = f"{lead} by {depth} by {cols}, {dtype}, {x_options}, {w_options}"
    weights = draw(world, 1, [depth, cols], dtype, w_options)
    w, bias = weights[world.rank], draw(world, 2, [cols], dtype)[0]

    shards = draw(world, 3, [*lead, depth], dtype, x_options)
    y, gathered = world.gather(shards[world.rank], w, bias=bias)
    assert_sum(
        world,
        y,
        [(np.concatenate([factor(x) for x in shards]), factor(w, True))],
        bias,
        dtype,
        f"gather {what}",
    )
    assert isinstance(gathered, fp4.QuantizedTensor) == (x_options is not None)
    values = array if x_options is None else lambda q: array(q.dequantize("float32"))
    assert_equal(values(gathered), np.concatenate([values(x) for x in shards]), f"gathered {what}")

    pairs = [(factor(x), factor(v, True)) for x, v in zip(shards, weights, strict=True)]
    assert_sum(
        world, world.reduce(shards[world.rank], w, bias=bias), pairs, bias, dtype, f"all-reduce {what}"
    )

    inputs = draw(world, 4, [lead[0] * world.size, *lead[1:], depth], dtype, x_options)
    pairs = [(factor(x), factor(v, True)) for x, v in zip(inputs, weights, strict=True)]
    assert_sum(
        world,
        world.scatter(inputs[world.rank], w, bias=bias),
        pairs,
        bias,
        dtype,
        f"scatter {what}",
        world.own,
    )


def check_one_ranks_shard_may_be_empty(world):
    size, rows = (0 if world.rank == 1 else 3), 12 * world.size
    x, w = tensor(np.ones([rows, size])), tensor(np.ones([size, 5]))
    total = 3 * (world.size - 1)
    assert_equal(world.reduce(x, w), np.full([rows, 5], total))
    assert_equal(world.scatter(x, w), np.full([12, 5], total))
    y, gathered = world.gather(tensor(np.ones([12, 5])), tensor(np.ones([5, size])))
    assert_equal(y, np.full([rows, size], 5))
    assert_equal(gathered, np.ones([rows, 5]))


def check_operations_that_no_one_waits_for_leave_the_group_usable(world):
    ranks, rows = world.connect(), 4 * world.size
    a, b = as_operand(tensor(np.ones([rows, 3]))), as_operand(tensor(np.ones([5, 3])))
    for turn in range(9):
        ranks.all_gather(tensor(np.ones([4, 3])))
        (ranks.matmul_all_reduce, ranks.matmul_reduce_scatter)[turn % 2](a, b, "float32")
        ranks.abandon()
        y = world.reduce(tensor(np.full([rows, 2], turn)), tensor(np.ones([2, 7])))
        assert_equal(y, np.full([rows, 7], 2 * turn * world.size))


def check_the_backend_asked_for_is_the_one_in_use(world):
    kinds = {"pipelined": Pipelined, "peer": Peer, "mc2": comm.mc2.Mc2}
    assert type(world.connect()) is kinds.get(world.name, Collective)
    calls = count_mc2_calls()
    compare_all_three(world, [4], 256, 8, "bfloat16")
    assert len(calls) == (3 if world.name == "mc2" and world.size != 3 else 0)


def check_plain_operands(world):
    for rows, dtype in itertools.product((0, 1, 3, 129), DTYPES):
        compare_all_three(world, [rows], 17, 15, dtype)
        compare_all_three(world, [rows], 272, 16, dtype)


def check_quantized_operands(world):
    for (x_options, w_options), (rows, depth, dtype) in itertools.product(
        OPERANDS, [(0, 64, "float32"), (1, 17, "float32"), (3, 256, "float16"), (129, 273, "bfloat16")]
    ):
        compare_all_three(world, [rows], depth, 15, dtype, x_options, w_options)


def check_inputs_of_any_rank_and_layout(world):
    compare_all_three(world, [3, 2], 17, 5, "float32")
    compare_all_three(world, [2, 3, 2], 256, 5, "bfloat16")
    vectors, (w, *_) = draw(world, 5, [17], "float32"), draw(world, 6, [17, 5], "float32")
    pairs = [(array(x), array(w)) for x in vectors]
    assert_sum(world, world.reduce(vectors[world.rank], w), pairs, None, "float32", "a vector")

    wide = draw(world, 7, [20, 4 * world.size + 1], "float32")[world.rank]
    strided, w = wide[2:19, 1:].t(), w.t().contiguous().t()
    for operation in (world.scatter, world.reduce, lambda *args: world.gather(*args)[0]):
        assert_equal(operation(strided, w), array(operation(strided.contiguous(), w.contiguous())))

    cube = draw(world, 8, [3, 2, 17], "float32")[world.rank]
    y, gathered = world.gather(fp4.quantize(cube), w)
    flat, _ = world.gather(fp4.quantize(cube.reshape([6, 17])), w)
    assert list(gathered.shape) == [3 * world.size, 2, 17]
    assert_equal(y, array(flat).reshape(3 * world.size, 2, 5))
    assert world.gather(cube, w, gather_output=False)[1] is None


def check_gradients_are_those_of_the_unfused_pair(world):
    random, size = np.random.default_rng(13), world.size
    xs, ws, grads = (
        random.integers(-3, 4, [size, *shape]) for shape in ([2 * size, 8], [8, 5], [2 * size * size, 5])
    )
    x, w, grad = xs[world.rank], ws[world.rank], grads[world.rank]
    through_all = world.own(sum(g @ v.T for g, v in zip(grads, ws, strict=True)))
    scattered, same = np.concatenate(grads[:, :2]), grads[0, : 2 * size]
    for operation, own_grad, for_x, for_w in (
        (
            lambda *args, bias: world.gather(*args, bias=bias)[0],
            grad,
            through_all,
            np.concatenate(xs).T @ grad,
        ),
        (world.scatter, grad[:2], scattered @ w.T, x.T @ scattered),
        (world.reduce, same, same @ w.T, x.T @ same),
    ):
        leaves = [tensor(values, grad=True) for values in (x, w, np.zeros(5))]
        operation(*leaves[:2], bias=leaves[2]).backward(tensor(own_grad))
        for leaf, expected in zip(leaves, (for_x, for_w, own_grad.sum(0)), strict=True):
            assert_equal(leaf.grad, expected)

        leaf, packed = tensor(x, grad=True), fp4.quantize(tensor(w), "e1m2", "channel", scaling="pow2")
        operation(leaf, packed, bias=None).backward(tensor(own_grad))
        assert_equal(leaf.grad, for_x)
    assert world.gather(tensor(x, grad=True), tensor(w))[1].stop_gradient


def check_ranks_of_ones_and_of_64s(world):
    levels = [1.0 if rank % 2 else 64.0 for rank in range(world.size)]
    expected = np.repeat(levels, 4)[:, None] * np.ones([1, 256])
    for options in (
        {},
        {"granularity": "tensor"},
        {"format": "e4m3", "granularity": "tensor"},
        {"format": "nvfp4"},
    ):
        x = fp4.quantize(tensor(np.full([4, 256], levels[world.rank])), **options)
        y, gathered = world.gather(x, tensor(np.eye(256)))
        assert_within(y, expected, 1e-6 * expected, str(options))
        assert_within(gathered.dequantize(), expected, 1e-6 * expected, str(options))


def check_bias_and_addend_are_added_once(world):
    for dtype in DTYPES:
        rows = 5 * world.size
        a, b = as_operand(tensor(np.ones([rows, 256]), dtype)), as_operand(tensor(np.zeros([7, 256]), dtype))
        bias, addend = tensor(np.ones(7)), np.arange(rows * 7).reshape(rows, 7)
        ranks = world.connect()
        assert_equal(ranks.matmul_all_reduce(a, b, dtype, bias, tensor(addend, dtype))(), addend + 1)
        own = world.own(addend)
        assert_equal(ranks.matmul_reduce_scatter(a, b, dtype, bias, tensor(own, dtype))(), own + 1)


def check_float16_parts_may_overflow_where_their_sum_does_not(world):
    signs = [1, -1] + [0] * (world.size - 2)
    x = tensor(np.full([2 * world.size, 256], 32.0 * signs[world.rank]), "float16")
    w, bias = tensor(np.full([256, 3], 32.0), "float16"), tensor([1, 2, 3], "float16")
    assert_equal(world.reduce(x, w, bias=bias), np.tile([1, 2, 3], [2 * world.size, 1]))
    assert_equal(world.scatter(x, w, bias=bias), np.tile([1, 2, 3], [2, 1]))


def check_a_nan_on_one_rank_reaches_its_row_everywhere(world):
    values = np.ones([3 * world.size, 256])
    values[1, 5] = np.nan if world.rank == world.size - 1 else 1
    w = tensor(np.ones([256, 4]), "bfloat16")
    for x in (tensor(values, "bfloat16"), fp4.quantize(tensor(values, "bfloat16"), clip=0.99)):
        for y, bad in (
            (world.gather(x, w)[0], [3 * world.size * (world.size - 1) + 1]),
            (world.reduce(x, w), [1]),
            (world.scatter(x, w), [1] if world.rank == 0 else []),
        ):
            assert np.flatnonzero(np.isnan(array(y)).any(axis=1)).tolist() == bad


def check_ten_repeats_are_bit_identical(world):
    for dtype, options in (("float32", None), ("bfloat16", {"clip": 0.99})):
        x = draw(world, 9, [9 * world.size, 260], dtype, options)[world.rank]
        w = draw(world, 10, [260, 33], dtype)[world.rank]
        runs = [
            [array(y) for y in (world.gather(x, w)[0], world.scatter(x, w), world.reduce(x, w))]
            for _ in range(10)
        ]
        assert len({b"".join(y.tobytes() for y in run) for run in runs}) == 1
        every_rank = array(comm.gather_last_axis(tensor(runs[0][2]), world.group))
        assert_equal(every_rank, np.tile(runs[0][2], world.size), "the all-reduce on each rank")


def check_started_operations_finish_in_any_order(world):
    ranks = world.connect()
    inputs = np.random.default_rng(11).integers(-3, 4, [world.size, 4 * world.size, 8])
    x, identity = tensor(inputs[world.rank]), as_operand(tensor(np.eye(8)))
    expected = [np.concatenate(inputs), world.own(inputs.sum(0)), inputs.sum(0)]
    for order in itertools.permutations(range(3)):
        waits = [
            ranks.all_gather(x),
            ranks.matmul_reduce_scatter(as_operand(x), identity, "float32"),
            ranks.matmul_all_reduce(as_operand(x), identity, "float32"),
        ]
        bits = paddle.to_tensor([0x7FC00000 - world.rank, world.rank], "int32")
        assert ranks.all_reduce_max(bits).tolist() == [0x7FC00000, world.size - 1]
        assert bits.tolist() == [0x7FC00000 - world.rank, world.rank]
        for which in order:
            assert_equal(waits[which](), expected[which], f"operation {which} of {order}")


def check_back_to_back_calls_with_changing_shapes_and_a_slow_rank(world):
    random, delays = np.random.default_rng(12), np.random.default_rng(world.rank)
    for call in range(world.stress_calls):
        rows, cols = random.integers(1, 12, 2)
        # Now and then a larger one, so that buffers grow in mid-run.
        rows, cols = (rows * 20, cols + call) if call % 250 == 249 else (rows, cols)
        # Sparse ones keep every sum exact in bfloat16, which MC2 needs.
        x = random.integers(-1, 2, [world.size, rows * world.size, 256]).astype("float32")
        w = (random.random([256, cols]) < 0.05).astype("float32")
        operation, expected = [
            (lambda *args: world.gather(*args)[0], np.concatenate(x) @ w),
            (world.scatter, world.own(x.sum(0) @ w)),
            (world.reduce, x.sum(0) @ w),
        ][random.integers(3)]
        if world.rank == world.size - 1 and delays.random() < 0.1:
            time.sleep(delays.random() * 0.003)
        assert_equal(
            operation(tensor(x[world.rank], "bfloat16"), tensor(w, "bfloat16")), expected, f"call {call}"
        )


def check_bad_input_is_refused_before_any_collective(world):
    x, w = tensor(np.ones([world.size, 8])), tensor(np.ones([8, 4]))
    # Were one of these to start a collective, the other ranks would meet it in the call below.
    if world.rank == 0:
        for error, words, call in (
            (
                ValueError,
                f"multiple of {world.size}",
                lambda: world.scatter(tensor(np.ones([world.size + 1, 8])), w),
            ),
            (ValueError, "8", lambda: world.gather(x, tensor(np.ones([7, 4])))),
            (ValueError, "bias", lambda: world.reduce(x, w, bias=tensor(np.ones(5)))),
            (TypeError, "int32", lambda: world.reduce(x.astype("int32"), w)),
            (ValueError, "by channel", lambda: world.gather(fp4.quantize(x, granularity="channel"), w)),
            (ValueError, "axis of rows", lambda: world.gather(x[0], w)),
        ):
            with pytest.raises(error, match=words):
                call()
    assert_equal(world.reduce(x, w), np.full([world.size, 4], 8 * world.size))


def run_on(group, label, name, calls):
    size = group.nranks if group else paddle.distributed.get_world_size()
    rank = group.rank if group else paddle.distributed.get_rank()
    with using(name) as backend:
        run_checks(globals(), label, World(group, size, rank, name, backend, calls))


def main(name, calls):
    size, rank = paddle.distributed.get_world_size(), paddle.distributed.get_rank()
    if size == 4 and not on_a_device():
        fp4.enable_cpu_fleet()  # Without it, making two gloo groups races.
    if size == 4:
        os.environ["NPU_SIM_CHIP"] = "Ascend950PR_9572"  # An A2 would give MC2 to the first group alone.
    let_ranks_leave_in_any_order()
    paddle.distributed.init_parallel_env()
    split_small_problems()
    run_on(None, f"{size} ranks", name, calls)
    if size == 4:
        halves = [paddle.distributed.new_group(ranks) for ranks in ([0, 1], [2, 3])]
        with pytest.raises(ValueError, match="not in group"):
            fp4.matmul_all_reduce(tensor([[1]]), tensor([[1]]), halves[rank < 2])
        run_on(halves[rank // 2], "2 of 4 ranks", name, calls)
    paddle.distributed.barrier()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
