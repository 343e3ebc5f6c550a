"""One rank of test_peer.py: `python -m tests.gpu.peer_ranks RANK SIZE DEVICE SCENARIO`."""

import itertools
import os
import signal
import stat
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from harness.peers import join
from paddle_fp4.core.agreement import CallContext
from paddle_fp4.core.formats import Spec
from paddle_fp4.core.operand import as_operand, gemm, left_operand
from paddle_fp4.core.peer import PeerComm
from paddle_fp4.core.quantize import quantize
from paddle_fp4.core.source import Source
from paddle_fp4.core.tensor import QuantizedTensor, message_of, with_message
from tests import reference
from tests.gpu.devices import journal
from tests.gpu.peer_devices import open_device

BY_CHANNEL = Spec("e2m1", "channel")
# How x and w are quantized.
OPERANDS = [
    (None, None),
    (Spec("e2m1", "token", clip=0.97), BY_CHANNEL),
    (Spec("e4m3", "token", clip=0.97), BY_CHANNEL),
    (Spec("e5m2", "token"), Spec("e4m3", "tensor")),
    (Spec("mxfp4", "block", "floor"), None),
]


class Rank:
    def __init__(self, rank, size, device):
        self.rank, self.size, self.device = rank, size, open_device(device, rank)
        self.ops, self.comm = self.device.ops, join(self.device, rank, size, split_rows=3)
        self.ones = self.matrix(np.ones([3, 16]), "float32")

    def matrix(self, values, dtype, spec=None):
        x = self.device.upload(values, dtype)
        return x if spec is None else quantize(self.ops, Source(x), spec, as_records=True)[0]

    def values(self, x):
        return self.device.download(x.dequantize("float32") if isinstance(x, QuantizedTensor) else x)

    def own(self, rows):
        return np.split(rows, self.size)[self.rank]

    def reduce(self, rows=2):
        ones = as_operand(self.ones[:rows])
        return self.comm.matmul_all_reduce(ones, ones, "float32")()

    def assert_close(self, got, expected, dtype, what):
        got = self.values(got)
        # Hopper adds FP8 products with about 14 bits, in an order that depends on the GEMM's tiles.
        exact = dtype == "float32" and self.ops.device != "cuda"
        limit = 1e-6 if exact else 2.0**-7 if dtype == "bfloat16" else 2.0**-9
        assert got.shape == expected.shape, (what, got.shape)
        assert np.linalg.norm(got - expected) <= limit * np.linalg.norm(expected), what

    def compare_with_unfused(self, rows, depth, dtype, x_spec, w_spec):
        what, random = (rows, depth, dtype, x_spec), np.random.default_rng(0)
        xs = [
            self.matrix(random.normal(0, 1 + r, [rows * self.size, depth]), dtype, x_spec)
            for r in range(self.size)
        ]
        ws = [
            as_operand(self.matrix(random.normal(size=[depth, 24]), dtype, w_spec), transpose=True)
            for _ in xs
        ]
        x, w, bias = xs[self.rank], ws[self.rank], self.matrix(random.normal(size=24), dtype)

        def unfused(x, w):
            return self.values(gemm(self.ops, left_operand(self.ops, x, w), w, "float32"))

        y, gathered = self.comm.all_gather_matmul(x, w, dtype, bias)
        self.assert_close(y, np.concatenate([unfused(x, w) for x in xs]) + self.values(bias), dtype, what)
        assert np.array_equal(self.values(gathered), np.concatenate([self.values(x) for x in xs])), what
        total = sum(map(unfused, xs, ws)) + self.values(bias)
        self.assert_close(self.comm.matmul_all_reduce(as_operand(x), w, dtype, bias)(), total, dtype, what)
        own = self.comm.matmul_reduce_scatter(as_operand(x), w, dtype, bias)()
        self.assert_close(own, self.own(total), dtype, what)
        if x_spec is None:  # as a gradient, which takes in the weight's scales
            w = as_operand(self.matrix(random.normal(size=[24, depth]), dtype, BY_CHANNEL), keep_summed=True)
            y, _ = self.comm.all_gather_matmul(x, w, dtype, keep=False)
            self.assert_close(y, np.concatenate([unfused(x, w) for x in xs]), dtype, what)
            assert not np.array_equal(unfused(x, w), unfused(x, replace(w, summed_scales=None))) or rows == 0

    def repeat(self):
        random = np.random.default_rng(self.rank)
        x, w = (as_operand(self.matrix(random.normal(size=[n, 64]), "float32")) for n in (9 * self.size, 33))
        for operation in (self.comm.matmul_all_reduce, self.comm.matmul_reduce_scatter):
            assert len({self.values(operation(x, w, "float32")()).tobytes() for _ in range(10)}) == 1

    def start_random_call(self, random, is_large):
        """Return a function that gives the result, and what it must be. Whole numbers keep it exact."""
        rows, cols = random.integers(1, 12, 2) + (300 if is_large else 0)
        xs = random.integers(-3, 4, [self.size, rows * self.size, 16]).astype("float32")
        w = random.integers(-3, 4, [cols, 16]).astype("float32")
        x, b = self.matrix(xs[self.rank], "float32"), as_operand(self.matrix(w, "float32"))
        kind = random.integers(4)
        if kind == 0:
            y, _ = self.comm.all_gather_matmul(x, b, "float32", keep=False)
            return lambda: y, np.concatenate(xs) @ w.T
        if kind == 1:
            return self.comm.all_gather(x), np.concatenate(xs)
        if kind == 2:
            return self.comm.matmul_reduce_scatter(as_operand(x), b, "float32"), self.own(xs.sum(0) @ w.T)
        return self.comm.matmul_all_reduce(as_operand(x), b, "float32"), xs.sum(0) @ w.T

    def back_to_back(self, calls):
        random, delays = np.random.default_rng(1), np.random.default_rng(self.rank)
        started, finished = [], []
        for call in range(1, calls + 1):
            if self.rank == self.size - 1 and delays.random() < 0.05:
                time.sleep(delays.random() * 0.003)
            started.append(self.start_random_call(random, is_large=call % 500 == 0))
            # Up to three are in flight, and each rank finishes them in an order of its own.
            if len(started) == 3 or random.random() < 0.5 or call == calls:
                finished += [(started[i][0](), started[i][1]) for i in delays.permutation(len(started))]
                started.clear()
            # Results are read in batches, so that the host runs far ahead of the device.
            if len(finished) >= 100 or call == calls:
                assert all(np.array_equal(self.values(y), expected) for y, expected in finished), (
                    f"by call {call}"
                )
                finished.clear()


def conform(rank):
    shapes = [(0, 32, "float32"), (1, 17, "float32"), (3, 64, "float16"), (129, 272, "bfloat16")]
    for shape, specs in itertools.product(shapes, OPERANDS):
        rank.compare_with_unfused(*shape, *specs)
    rank.repeat()
    rank.back_to_back(2000)
    rank.comm.group.split_rows = 0  # the subgroups that a GPU would get
    rank.back_to_back(50)


def conform_in_8_bits(rank):
    """The products are exact, so every result must have the reference's bits."""
    comm, random = (
        PeerComm(rank.comm.group, CallContext(rank.size, "a test", wire=8)),
        np.random.default_rng(0),
    )
    shapes = [(0, 32), (1, 17), (3, 64), (129, 272), (300, 512)] * 3
    for (rows, cols), split_rows in zip(shapes, itertools.cycle([3, 10**6, 0])):
        comm.group.split_rows = split_rows
        xs = random.integers(-9, 10, [rank.size, rows * rank.size, cols]).astype("float32")
        x, identity = rank.matrix(xs[rank.rank], "float32"), as_operand(rank.matrix(np.eye(cols), "float32"))
        gathered = reference.wire_sum([np.concatenate(xs)])
        started = [
            (comm.all_gather(x, is_gradient=True), gathered),
            (
                comm.matmul_reduce_scatter(as_operand(x), identity, "float32"),
                rank.own(reference.wire_sum(xs)),
            ),
            (
                comm.matmul_all_reduce(as_operand(x[1:]), identity, "float32"),
                reference.wire_sum(xs[:, 1:], all_reduce=True),
            ),
        ]
        for result, expected in [(wait(), expected) for wait, expected in started]:
            assert np.array_equal(rank.values(result), expected), (rows, cols)
        for keep in (False, True):
            y, _ = comm.all_gather_matmul(x, identity, "float32", keep=keep, is_gradient=True)
            rank.assert_close(y, gathered, "float32", (rows, cols))


def run_ahead(rank):
    """Once its buffers have grown, a call returns while the device is still busy."""
    rank.values(rank.reduce())
    rank.device.stall(2)
    start = time.monotonic()
    results = [rank.reduce() for _ in range(5)]
    queued = time.monotonic()
    assert all((rank.values(y) == 16 * rank.size).all() for y in results)
    assert queued - start < time.monotonic() - queued


def stay_packed(rank):
    """A rank's rows start inside a tile of swizzled scales, and then on one."""
    for spec, rows in itertools.product((Spec("nvfp4", "block"), Spec("mxfp4", "block", "floor")), (70, 128)):
        random, total = np.random.default_rng(0), rank.size * rows
        x, made = quantize(
            rank.ops,
            Source(rank.matrix(random.normal(size=[total, 64]), "float32")),
            spec,
            operands=[False],
            as_records=True,
        )
        w = rank.matrix(random.normal(size=[24, 64]), "float32", spec)
        a, b, whole = as_operand(x, expansions=made), as_operand(w), rank.values(x) @ rank.values(w).T
        assert a.encoding == b.encoding == spec.format
        own = with_message(x, rank.own(message_of(x)))
        rank.assert_close(rank.comm.all_gather_matmul(own, b, "float32")[0], whole, "float32", spec)
        summed = rank.comm.matmul_reduce_scatter(a, b, "float32")()
        rank.assert_close(summed, rank.size * rank.own(whole), "float32", spec)
    assert {line for line in journal()[-8:] if line != "search"} == {"e2m1 e2m1 f32"}


def list_segments(rank):
    rank.values(rank.reduce())
    for path in Path("/proc/self/fd").iterdir():
        if path.is_symlink() and "paddle_fp4-" in os.readlink(path):
            status = path.stat()
            print(f"segment with mode {stat.S_IMODE(status.st_mode):o} and {status.st_nlink} names")


def be_killed(rank):
    list_segments(rank)
    if rank.rank == 1:
        time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGKILL)
    rank.reduce()


def be_killed_with_work_queued(rank):
    rank.values(rank.reduce())
    if rank.rank == 1:
        rank.device.stall(20)
    y = rank.reduce()
    if rank.rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    print("got", rank.values(y))


def stay_away(rank):
    rank.values(rank.reduce())
    rank.comm.context.timeout = 0.5
    if rank.rank != 1:
        rank.reduce()
    time.sleep(3)


def disagree(rank):
    rank.reduce(rows=3 if rank.rank == 1 else 2)


if __name__ == "__main__":
    number, size, device, scenario = sys.argv[1:]
    globals()[scenario](Rank(int(number), int(size), device))
    print("done")
