"""What the peer ops cost on one GPU, and a model of their gain on eight, as Markdown. It needs no Paddle.

python -m benchmarks.gpu.peer [--link GB_PER_SECOND] [--dry-run]
"""

from __future__ import annotations

import argparse
import json
import os
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from benchmarks.gpu.clocks import back_to_back_ms, device_ms
from benchmarks.tables import print_table
from harness.peers import Torch, join, run_ranks
from paddle_fp4.core.library import native
from paddle_fp4.core.operand import as_operand, gemm
from paddle_fp4.core.peer import SPLIT_ROWS, PeerComm
from paddle_fp4.core.quantize import quantize
from paddle_fp4.core.recipe import PRESETS
from paddle_fp4.core.source import Source
from paddle_fp4.core.tensor import message_of, nbytes, with_message

# In and out of a Llama-3-8B MLP's two linears, before they are split over the ranks.
LINEARS = {
    "all_gather_matmul": (4096, 28672),
    "matmul_reduce_scatter": (14336, 4096),
    "matmul_all_reduce": (14336, 4096),
}
TOKENS = 8192
MODELLED_RANKS = 8
DTYPE = "bfloat16"


class Problem:
    """One rank's share of an operation, in FP4. All ranks have the same values, so the result is known."""

    def __init__(self, device: Torch, operation: str, ranks: int) -> None:
        self.device, self.ops, self.operation, self.ranks = device, device.ops, operation, ranks
        self.gathers = operation == "all_gather_matmul"
        depth, cols = LINEARS[operation]
        shape = (TOKENS, depth, cols // ranks) if self.gathers else (TOKENS, depth // ranks, cols)
        self.shape = tokens, depth, cols = [
            size // (1 if self.ops.device == "cuda" else 32) for size in shape
        ]
        random, scheme = np.random.default_rng(0), PRESETS["fp4"].scheme
        shard = random.standard_normal([tokens // ranks, depth], "float32")
        self.x, self.w = (
            device.upload(np.tile(shard, [ranks, 1]), DTYPE),
            device.upload(random.standard_normal([depth, cols], "float32"), DTYPE),
        )
        self.whole, self.shard = (
            quantize(self.ops, Source(x), scheme.input[0], as_records=True)[0]
            for x in (self.x, self.x[: len(shard)])
        )
        self.a = as_operand(self.whole)
        self.b = as_operand(quantize(self.ops, Source(self.w), scheme.weight[0])[0], transpose=True)
        sent = nbytes(self.ops, self.shard) if self.gathers else 2 * len(shard) * cols
        self.team = native().ranks_per_gemm(ranks, sent, 2 * len(shard) * depth * cols)

    def unsplit(self) -> object:
        return gemm(self.ops, as_operand(self.whole) if self.gathers else self.a, self.b, DTYPE)

    def split(self) -> None:
        """The GEMMs that the fused op runs, with nothing else."""
        rows = self.team * self.shard.shape[0]
        for first in range(0, self.shape[0], rows):
            part = slice(first, first + rows)
            if self.gathers:
                a = as_operand(with_message(self.whole, message_of(self.whole)[part]))
            else:
                a = replace(self.a, values=self.a.values[part], scales=self.a.scales[part])
            gemm(self.ops, a, self.b, DTYPE)

    def fused(self, comm: PeerComm) -> object:
        if self.gathers:
            return comm.all_gather_matmul(self.shard, self.b, DTYPE, keep=False)[0]
        return getattr(comm, self.operation)(self.a, self.b, DTYPE)()

    def check(self, comm: PeerComm) -> None:
        got = self.fused(comm).float()
        expected = self.unsplit().float()[: len(got)] * (1 if self.gathers else self.ranks)
        if not (got - expected).norm() <= 2**-7 * expected.norm():
            sys.exit(f"{self.operation} gave a wrong result.")

    def bytes_sent(self, packed: bool) -> int:
        if self.gathers:
            return (self.ranks - 1) * nbytes(
                self.ops, self.shard if packed else self.x[: self.shard.shape[0]]
            )
        rounds = 2 if self.operation == "matmul_all_reduce" else 1
        return rounds * (self.ranks - 1) * self.shard.shape[0] * self.shape[2] * 2


def on_each_rank(rank: int, ranks: int, kind: str) -> None:
    device = Torch(kind, 0)
    comm, times = join(device, rank, ranks, SPLIT_ROWS["cuda"] if kind == "cuda" else 1), {}
    for operation in LINEARS:
        problem = Problem(device, operation, ranks)
        problem.check(comm)
        times[operation] = back_to_back_ms(partial(problem.fused, comm), kind, count=10, rounds=5)
    print(json.dumps(times))


def fused_ms(ranks: int, kind: str) -> dict[str, float]:
    """The processes take turns on the card, so one rank's time is the total over their number."""
    ended = run_ranks("benchmarks.gpu.peer", ranks, kind, env={"BENCH_IS_RANK": "1"})
    if any(rank.returncode != 0 for rank in ended):
        sys.exit("\n".join(rank.log for rank in ended))
    return {operation: ms / ranks for operation, ms in json.loads(ended[0].log.splitlines()[-1]).items()}


def measured_rows(device: Torch, gemm_ms: dict[str, tuple[float, float]]) -> Iterator[list[object]]:
    """Leaves in `gemm_ms` the last ranks' times for each operation: of one GEMM, and of the split ones."""
    for ranks in (2, 4, MODELLED_RANKS):
        fused = fused_ms(ranks, device.ops.device) if ranks < MODELLED_RANKS else {}
        for operation in LINEARS:
            problem = Problem(device, operation, ranks)
            # This leaves out Python's time between launches, which the fused op does not have.
            unsplit = device_ms(problem.unsplit, device.ops.device)
            split = device_ms(problem.split, device.ops.device)
            gemm_ms[operation] = unsplit, split
            shape, kept = ", ".join(map(str, problem.shape)), f"{unsplit / split:.0%}"
            yield [operation, ranks, shape, problem.team, unsplit, split, kept, fused.get(operation, "")]


def modelled_row(device: Torch, operation: str, unsplit: float, split: float, link: float) -> list[object]:
    problem = Problem(device, operation, MODELLED_RANKS)
    bf16 = device_ms(partial(device.torch.matmul, problem.x, problem.w), device.ops.device)
    plain, packed = (problem.bytes_sent(packed) / link / 1e6 for packed in (False, True))
    # No GEMM hides the copies within a rank's own team, or the second half of an all-reduce.
    second_half = packed / 2 if operation == "matmul_all_reduce" else 0
    copies, team, ranks = packed - second_half, problem.team, problem.ranks
    overlapped = max(split + copies * (team - 1) / (ranks - 1), copies + split * team / ranks) + second_half
    sent = f"{problem.bytes_sent(False) / 1e6:.1f} / {problem.bytes_sent(True) / 1e6:.1f}"
    return [operation, sent, bf16 + plain, unsplit + packed, overlapped, (bf16 + plain) / overlapped]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--link", type=float, default=350, help="GB/s that the model assumes a GPU can send")
    parser.add_argument("--dry-run", action="store_true", help="small shapes on the CPU, to try this script")
    args = parser.parse_args()
    device = Torch("cpu" if args.dry_run else "cuda", 0)
    print(f"{device.ops.description}{' (a dry run: these figures mean nothing)' * args.dry_run}")
    gemm_ms: dict[str, tuple[float, float]] = {}
    head = [
        "operation",
        "ranks",
        "tokens, in, out",
        "ranks a GEMM",
        "one GEMM",
        "split GEMMs",
        "speed kept",
        "whole op, a rank",
    ]
    title = "Measured on one card, ms. This shows overhead, not a gain from NVLink."
    print_table(title, head, measured_rows(device, gemm_ms))
    head = [
        "operation",
        "MB sent: bf16 / FP4",
        "bf16, unfused",
        "FP4, unfused",
        "FP4, peer",
        "speed over bf16",
    ]
    title = f"A MODEL of 8 GPUs, ms: the GEMM times above, and bytes at an assumed {args.link:g} GB/s"
    print_table(title, head, (modelled_row(device, name, *gemm_ms[name], args.link) for name in LINEARS))


if __name__ == "__main__":
    if os.environ.get("BENCH_IS_RANK"):
        on_each_rank(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
    else:
        main()
