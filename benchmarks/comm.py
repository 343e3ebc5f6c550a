"""The backends on 2 CPU ranks, and a parallel pair of layers beside fleet's, as Markdown.

python -m benchmarks.comm [--steps-only]
"""

from __future__ import annotations

import contextlib
import io
import os
import socket
import struct
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import product
from pathlib import Path

import paddle
from paddle.distributed import fleet
from paddle.distributed.fleet.utils import sequence_parallel_utils

import paddle_fp4 as fp4
from benchmarks.tables import print_table
from benchmarks.timing import median_ms, wall_clock
from harness.launcher import launch
from paddle_fp4.comm import peer
from paddle_fp4.comm.backends import async_group_of

BACKENDS = ("collective", "pipelined", "peer")
OPERATIONS = (fp4.all_gather_matmul, fp4.matmul_reduce_scatter, fp4.matmul_all_reduce)
REPORT = "report: "
TCP_BYTES_ACKED = 120  # its offset in Linux's struct tcp_info


@contextlib.contextmanager
def reporting() -> Iterator[None]:
    """Mark what a rank prints, so that `print_report` can tell it from Paddle's lines in the rank's log."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        yield
    for line in printed.getvalue().splitlines():
        print(REPORT + line, flush=True)


def print_report(log: str) -> None:
    print("\n".join(line.removeprefix(REPORT) for line in log.splitlines() if line.startswith(REPORT)))


def slowest_rank_clock(call: Callable[[], object]) -> float:
    paddle.distributed.barrier()
    ms = paddle.to_tensor([wall_clock(call)], "float64")
    paddle.distributed.all_reduce(ms, paddle.distributed.ReduceOp.MAX)
    return ms.item()


def time_on_ranks(
    calls: Mapping[str, Callable[[], object]], seconds: float, rounds: int = 5
) -> dict[str, float]:
    return median_ms(calls, rounds=rounds, clock=slowest_rank_clock, seconds=seconds)


def socket_bytes() -> int:
    total = 0
    for descriptor in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/self/fd/{descriptor}").startswith("socket:"):
                with socket.socket(fileno=os.dup(int(descriptor))) as connection:
                    info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 256)
                total += struct.unpack_from("Q", info, TCP_BYTES_ACKED)[0]
    return total


def bytes_sent(call: Callable[[], object], counter: Callable[[], int] = socket_bytes) -> int:
    """Count what this rank sends during the call. The barriers add a few bytes."""
    paddle.distributed.barrier()
    before = counter()
    call()
    paddle.distributed.barrier()
    return counter() - before


def megabytes_sent(call: Callable[[], object], group: object) -> float:
    """Count what this rank writes to its sockets and to the other rank's memory."""
    shared = peer.open_group(async_group_of(group))
    if isinstance(shared, str):
        sys.exit(f"There is no peer backend to measure: {shared}.")
    return bytes_sent(call, lambda: socket_bytes() + shared.bytes_sent) / 1e6


def pair_step(
    group: object, tokens: int, width: int, hidden: int, sequence: bool, **options: object
) -> Callable[[], None]:
    """Return the forward and backward of a column and a row layer in bf16."""
    layers = {"bias1": False, "bias2": False, "mp_group": group, "sequence_parallel": sequence}
    model = fp4.MLP(width, hidden, **layers, **options).to(dtype="bfloat16")
    rows = tokens // group.nranks if sequence else tokens
    x, grad = (paddle.randn([rows, width]).astype("bfloat16") for _ in range(2))
    x.stop_gradient = False

    def step() -> None:
        model(x).backward(grad)
        model.clear_gradients(set_to_zero=False)
        x.clear_gradient(False)

    return step


def operands(gathers: bool, tokens: int, depth: int, cols: int, packed: bool) -> tuple[object, object]:
    x, w = paddle.randn([tokens // 2 if gathers else tokens, depth]), paddle.randn([depth, cols])
    return (fp4.quantize(x, clip=0.99), fp4.quantize(w, granularity="channel")) if packed else (x, w)


def operation_rows(group: object) -> Iterable[list[object]]:
    for operation in OPERATIONS:
        gathers = operation is fp4.all_gather_matmul
        heavy = (2048, 2048, 64) if gathers else (2048, 64, 2048)
        for shape in (heavy, (2048, 512, 512), (512, 2048, 2048), (16, 2048, 2048)):
            for packed in (False, True):
                x, w = operands(gathers, *shape, packed)
                calls = {backend: partial(operation, x, w, group, backend=backend) for backend in BACKENDS}
                ms = time_on_ranks(calls, seconds=1.5)
                sent = " / ".join(
                    f"{megabytes_sent(calls[name], group):.2f}" for name in ("collective", "peer")
                )
                labels = operation.__name__, ", ".join(map(str, shape)), "FP4" if packed else "fp32"
                yield [*labels, *ms.values(), ms["collective"] / ms["peer"], sent]


def training_step(column: type, row: type, rows: int, **options: object) -> Callable[[], None]:
    width, hidden = 1024, 2816
    model = paddle.nn.Sequential(
        column(width, hidden, has_bias=True, gather_output=False, **options),
        row(hidden, width, has_bias=True, input_is_parallel=True, **options),
    )
    optimizer = paddle.optimizer.SGD(1e-4, parameters=model.parameters())
    x, grad = paddle.randn([rows, width]), paddle.randn([rows, width])
    x.stop_gradient = False

    def step() -> None:
        model(x).backward(grad)
        optimizer.step()
        optimizer.clear_grad()
        x.clear_gradient()

    return step


def step_rows(group: object) -> Iterable[list[object]]:
    for label, stock, kind, rows in (
        ("tensor", fleet.meta_parallel, "ParallelLinear", 1024),
        ("sequence", sequence_parallel_utils, "SequenceParallelLinear", 512),
    ):
        theirs, ours = ([getattr(home, side + kind) for side in ("Column", "Row")] for home in (stock, fp4))
        calls = {"fleet, fp32": training_step(*theirs, rows)}
        for recipe, backend, wire in (
            ("off", "peer", 16),
            *product(["fp4"], ("collective", "peer"), (16, 8)),
        ):
            options = {"recipe": recipe, "backend": backend, "wire": wire}
            calls[f"`{recipe}`, `{backend}`, `wire={wire}`"] = training_step(*ours, rows, **options)
        ms = time_on_ranks(calls, seconds=8)
        for name, call in calls.items():
            yield [label, name, ms[name], ms["fleet, fp32"] / ms[name], megabytes_sent(call, group)]


def on_each_rank() -> None:
    fp4.enable_cpu_fleet()
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {"mp_degree": 2}
    fleet.init(is_collective=True, strategy=strategy)
    fleet.meta_parallel.model_parallel_random_seed(0)
    group = fleet.get_hybrid_communicate_group().get_model_parallel_group()
    head = [
        "operation",
        "tokens, in, out",
        "operands",
        *BACKENDS,
        "peer's speed",
        "MB sent: collective / peer",
    ]
    if "--steps-only" not in sys.argv:
        print_table("One operation on 2 ranks, ms", head, operation_rows(group))
    head = ["parallelism", "layers", "ms", "speed", "MB sent"]
    print_table(
        "A training step of a column and a row layer: 1024 tokens, 1024 to 2816 to 1024",
        head,
        step_rows(group),
    )


if __name__ == "__main__":
    if "PADDLE_TRAINER_ID" in os.environ:
        with reporting():
            on_each_rank()
    else:
        print_report(launch(Path(__file__).resolve(), *sys.argv[1:], timeout=900).rank_logs[0])
