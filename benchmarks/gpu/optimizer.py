"""Time the optimizer's kernels on a GPU, beside copy bandwidth and torch's fused AdamW. It needs no Paddle.

Usage: python -m benchmarks.gpu.optimizer [--dry-run]
"""

from __future__ import annotations

import argparse
from collections.abc import Iterator

import torch

from benchmarks.gpu.bench import Bench, check
from benchmarks.tables import print_table

RATE, BETA1, BETA2 = 0.1, 0.9, 0.95
# The first step's, whose bias corrections are 1 - beta.
RULE = {"beta1": BETA1, "beta2": BETA2, "step_size": RATE * (1 - BETA2) ** 0.5 / (1 - BETA1), "seed": 1}
RULE |= {"epsilon": 1e-8 * (1 - BETA2) ** 0.5, "decay": 0.01 * RATE}


def rows(bench: Bench, shape: tuple[int, int]) -> Iterator[list[object]]:
    start, dense = 0.02 * bench.random(*map(bench.size, shape)), bench.random(*map(bench.size, shape))
    blocks = dense.numel() // 128

    def pack(values: torch.Tensor, name: str, scales: str) -> dict[str, torch.Tensor]:
        out = bench.ops.run("pack_blocks", {"values": values}, blocks=blocks)
        return {name: out["codes"], scales: out["scales"]}

    def row(name: str, ms: float, share: float) -> list[object]:
        return [f"{shape[0]} x {shape[1]}", name, ms, f"{share:.0%}"]

    master = start.float()
    master.grad = dense.float()
    stock = torch.optim.AdamW([master], RATE, (BETA1, BETA2), fused=True)
    stock.step()
    wanted = master.clone()
    ms = bench.time(stock.step)
    yield row("torch's fused AdamW, fp32", ms, 7 * master.nbytes / ms / bench.copy_rate)

    packed = pack(dense, "gradient", "gradient_scales")
    for name, gradient in (("FP8", packed), ("bf16", {"gradient": dense})):
        state = {"weight": start.clone(), "moment2": torch.zeros_like(start)}
        state |= pack(torch.zeros_like(start), "moment1", "moment1_scales")
        bench.ops.run("adamw", state | gradient, **RULE)
        check(f"the step with a {name} gradient", state["weight"], wanted, 0.02)
        # The state is read and written, and the gradient only read.
        moved = sum(x.nbytes for x in (*state.values(), *state.values(), *gradient.values()))
        ms = bench.time(lambda inputs=state | gradient: bench.ops.run("adamw", inputs, **RULE))
        yield row(f"step, {name} gradient", ms, moved / ms / bench.copy_rate)

    addition = {"values": dense, **pack(dense, "addends", "addend_scales")}
    yield row("adding a gradient into FP8", *bench.time_op("pack_blocks", addition, {"blocks": blocks}))
    yield row("an FP8 gradient's norm", *bench.time_op("block_squares", packed, {}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dry-run", action="store_true", help="try the script on the CPU, at tiny sizes")
    dry_run = parser.parse_args().dry_run
    if not dry_run and not torch.cuda.is_available():
        parser.error("torch finds no GPU. --dry-run tries the script without one.")
    torch.manual_seed(0)
    bench = Bench(dry_run)
    print(f"# {'DRY RUN, not a measurement: ' * dry_run}{bench.ops.description}")
    table = (row for shape in ((4096, 4096), (4096, 28672)) for row in rows(bench, shape))
    print_table("The optimizer on bf16 weights", ["weight", "work", "ms", "of copy bandwidth"], table)


if __name__ == "__main__":
    main()
