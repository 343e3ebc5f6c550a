"""What the 8-bit wire saves in bytes and costs in error, in bf16 at width 4096, as Markdown.

python -m benchmarks.wire. It runs 2 and 4 CPU ranks on gloo, counts at their sockets, and times nothing.
"""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import paddle

import paddle_fp4 as fp4
from benchmarks.comm import bytes_sent, pair_step, print_report, reporting
from benchmarks.tables import print_table
from harness.launcher import launch
from paddle_fp4.paddle_api.cpu_fleet import let_ranks_leave_in_any_order

WIDTH, TOKENS = 4096, 512
MASSIVE_CHANNEL = 5


def byte_rows(group: object) -> Iterable[list[object]]:
    for sequence in (True, False):
        sent = []
        for recipe, wire in (("off", 16), ("off", 8), ("fp4", 16), ("fp4", 8)):
            options = {"recipe": recipe, "wire": wire, "backend": "collective"}
            step = pair_step(group, TOKENS, WIDTH, 256, sequence, **options)
            step()  # the ranks' first call also compares their settings
            sent.append(bytes_sent(step))
        shares = (f"{count / sent[0]:.1%}" for count in sent[1:])
        yield ["tensor and sequence" if sequence else "tensor alone", f"{sent[0] / 1e6:.1f}", *shares]


def error_rows(group: object) -> Iterable[list[object]]:
    def operands(rank: int) -> list[paddle.Tensor]:
        random = np.random.default_rng(rank)
        x, w = (random.standard_normal(shape, "float32") for shape in ([TOKENS, 64], [64, WIDTH]))
        w[:, MASSIVE_CHANNEL] *= 100
        return [paddle.to_tensor(values).astype("bfloat16") for values in (x, w)]

    def values(x: paddle.Tensor) -> np.ndarray:
        return x.astype("float32").numpy().astype("float64")

    exact = sum(values(x) @ values(w) for x, w in map(operands, range(group.nranks)))
    for operation in (fp4.matmul_reduce_scatter, fp4.matmul_all_reduce):
        row: list[object] = [f"`{operation.__name__}`"]
        for wire in (16, 8):
            found = values(operation(*operands(group.rank), group, backend="collective", wire=wire))
            # Only the first rank reports, and its rows come first.
            found, wanted = (np.delete(x, MASSIVE_CHANNEL, axis=1) for x in (found, exact[: len(found)]))
            row.append(f"{np.linalg.norm(found - wanted) / np.linalg.norm(wanted):.2%}")
        yield row


def on_each_rank() -> None:
    let_ranks_leave_in_any_order()
    paddle.distributed.init_parallel_env()
    group = paddle.distributed.get_group(0)
    head = ["parallelism", "`off`, MB", "`off`, `wire=8`", "`fp4`, `wire=16`", "`fp4`, `wire=8`"]
    print_table(f"What a rank sends in a layer pair's step, {group.nranks} ranks", head, byte_rows(group))
    title = f"A sum's error beside a channel 100 times the rest, {group.nranks} ranks"
    print_table(title, ["operation", "`wire=16`", "`wire=8`"], error_rows(group))


if __name__ == "__main__":
    if "PADDLE_TRAINER_ID" in os.environ:
        with reporting():
            on_each_rank()
    else:
        for ranks in (2, 4):
            print_report(launch(Path(__file__).resolve(), nproc=ranks).rank_logs[0])
