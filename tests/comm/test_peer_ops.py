"""The three peer ops as Paddle sees them, in a group of one rank."""

import paddle
import pytest

from paddle_fp4.core.agreement import CallContext, CommError
from paddle_fp4.core.library import native
from paddle_fp4.core.operand import as_operand
from paddle_fp4.core.peer import SLOTS, PeerComm, PeerGroup, find_transport
from paddle_fp4.ops import ops_for
from paddle_fp4.ops.native import run_custom_op

WEIGHT = {"b": ([5, 32], "bfloat16")}
PACKED = {"records": ([-1, 8], "int32")}
BY_TOKEN = {"granularity": "token", "cols": 32, "prepare": "operand"}


@pytest.fixture
def ops():
    return ops_for(paddle.ones([1]))


def new_group(ops, rank=0, size=1):
    return PeerGroup(ops, find_transport("cpu"), rank, size, split_rows=1)


@pytest.fixture
def alone(ops):
    group = new_group(ops)
    group.connect([group.address])
    return PeerComm(group, CallContext(1, "a test"))


@pytest.mark.parametrize("rows", [12, -1])
@pytest.mark.parametrize(
    "op, inputs, options, outputs",
    [
        (
            "all_gather_matmul",
            {"x": ([-1, 32], "bfloat16")} | WEIGHT,
            {"keep": True},
            {"out": ([48, 5], "float16"), "gathered": ([48, 32], "bfloat16")},
        ),
        ("all_gather_matmul", PACKED | WEIGHT, BY_TOKEN, {"out": ([48, 5], "float16")}),
        (
            "all_gather_matmul",
            PACKED,
            BY_TOKEN | {"keep": True},
            {"gathered": ([48, 8], "int32")},
        ),
        ("matmul_reduce_scatter", {"a": ([-1, 32], "float32")} | WEIGHT, {}, {"out": ([3, 5], "float16")}),
        ("matmul_all_reduce", {"a": ([-1, 32], "float32")} | WEIGHT, {}, {"out": ([12, 5], "float16")}),
        ("matmul_all_reduce", {"a": ([-1, 32], "float32")} | WEIGHT, {"phase": "start"}, {}),
    ],
)
def test_shapes_and_dtypes_are_inferred_for_four_ranks(ops, op, inputs, options, outputs, rows):
    paddle.enable_static()
    try:
        with paddle.static.program_guard(paddle.static.Program()):
            given = {
                name: paddle.static.data(name, [rows if n < 0 else n for n in shape], dtype)
                for name, (shape, dtype) in inputs.items()
            }
            values = run_custom_op(op, given, {"ranks": 4, "depth": 32, "dtype": "float16", **options})
            got = {name: (list(value.shape), value.dtype.name.lower()) for name, value in values.items()}
    finally:
        paddle.disable_static()
    assert got == {
        name: ([-1 if rows < 0 else shape[0], *shape[1:]], dtype) for name, (shape, dtype) in outputs.items()
    }


@pytest.mark.parametrize(
    "ranks, megabytes, gigaflops, subgroup",
    [
        (8, 2.4, 30, 4),  # a packed gather into a Llama-3-8B MLP: short copies, so few GEMMs
        (8, 8.4, 15, 2),  # its reduce-scatter
        (8, 100, 400, 1),  # long copies, which only the most GEMMs hide
        (8, 0.01, 0.1, 8),  # a few tokens
        (6, 2.4, 30, 3),
    ],
)
def test_a_gemm_takes_several_ranks_rows_where_their_copies_are_short(ranks, megabytes, gigaflops, subgroup):
    assert native().ranks_per_gemm(ranks, megabytes * 1e6, gigaflops * 1e9) == subgroup


def test_slots_are_limited_and_used_again(alone):
    for _ in range(2):
        waits = [alone.all_gather(paddle.full([1, 2], float(slot))) for slot in range(SLOTS)]
        with pytest.raises(RuntimeError, match="8 peer operations are in flight"):
            alone.all_gather(paddle.ones([1, 2]))
        assert [wait().tolist() for wait in waits] == [[[slot, slot]] for slot in range(SLOTS)]


def test_abandoned_operations_free_their_slots(alone):
    for value in range(2 * SLOTS):
        alone.all_gather(paddle.full([1, 2], -1.0))
        alone.abandon()
        assert alone.all_gather(paddle.full([1, 2], float(value)))().tolist() == [[value, value]]


def test_the_custom_ops_run_in_a_group(alone):
    x, w = paddle.arange(8.0).reshape([2, 4]), paddle.eye(4) * 2
    options = {"group": alone.group.native.number, "ranks": 1, "depth": 4}
    for op, name in (("all_gather_matmul", "x"), ("matmul_reduce_scatter", "a"), ("matmul_all_reduce", "a")):
        assert run_custom_op(op, {name: x, "b": w}, options)["out"].tolist() == (2 * x).tolist()


def test_a_refused_call_leaves_the_group_usable(alone):
    a = as_operand(paddle.ones([2, 4]))
    with pytest.raises(ValueError, match="bias has shape"):
        alone.matmul_all_reduce(a, a, "float32", paddle.ones([3]))
    assert alone.matmul_all_reduce(a, a, "float32")().tolist() == [[4, 4], [4, 4]]


def test_finishing_what_was_not_started_is_an_error(alone):
    with pytest.raises(RuntimeError, match="was not started"):
        alone._run("all_gather_matmul", {"x": paddle.ones([1, 2])}, {"phase": "finish"})


def test_an_op_needs_a_connected_group(ops):
    x = {"x": paddle.ones([1, 2])}
    with pytest.raises(ValueError, match="no peer group 1000000"):
        ops.run("all_gather_matmul", x, group=10**6, ranks=1)
    with pytest.raises(ValueError, match="not connected"):
        PeerComm(new_group(ops), CallContext(1, "a test")).all_gather(x["x"])


def test_a_group_has_at_most_16_ranks(ops):
    with pytest.raises(CommError, match="up to 16 ranks, not 17"):
        new_group(ops, size=17)


def test_a_stale_address_is_not_mapped(ops):
    own, other = new_group(ops, 0, 2), new_group(ops, 1, 2)
    place, _, token = other.address.rpartition(" ")
    with pytest.raises(CommError, match="is not the other rank's shared memory"):
        own.connect([own.address, f"{place} {int(token) ^ 1}"])
