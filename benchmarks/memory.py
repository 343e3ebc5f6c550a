"""Print the simulated device's peak memory under `fp4`, over stock's, for a Llama in bf16 O2 with main_grad.

Usage: python -m benchmarks.memory [ROW ...]. Rows count from 1, and the default is all of them.
"""

from __future__ import annotations

import argparse
from functools import cache
from typing import Any

from benchmarks.tables import print_table
from harness.device.training import train

LEAN = {"fp4_mlp_checkpoint": 2, "fp4_optimizer": True, "fp4_weight_gradient": "fp8"}
# What each row changes in the 8-layer case: parts of harness/device/cases.py, the kernels, and our keys.
ROWS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "8 layers": ("", "native", {}),
    "with `recompute`": ("+rc", "native", {}),
    "2,048 tokens": ("+longer", "native", {}),
    "4 micro-batches": ("+micro4", "native", {}),
    "2 pipeline stages, 4 micro-batches": ("+micro4+pp", "native", {}),
    "32 layers, on the portable path": ("+deep", "portable", {}),
    "8 layers, on the portable path": ("", "portable", {}),
    "4 micro-batches, `fp4_reuse_weights: 1`": ("+micro4", "native", {"fp4_reuse_weights": 1}),
    "`fp4_mlp_fp8: 1`": ("", "native", {"fp4_mlp_fp8": 1}),
    "`fp4_mlp_checkpoint: 2`": ("", "native", {"fp4_mlp_checkpoint": 2}),
    "that, with `fp4.AdamW` and FP8 gradients": ("", "native", LEAN),
}


@cache
def stock_run(case: str) -> Any:
    return train(case)


def measure(name: str) -> list[str]:
    parts, kernels, keys = ROWS[name]
    case = f"o2+mg+long{parts}"
    stock, ours = stock_run(case), train(case, "fp4", kernels, **keys)
    if not abs(ours.losses[-1] / stock.losses[-1] - 1) < 0.05:
        raise SystemExit(f"{name}: the losses are {ours.losses}, and stock's {stock.losses}.")
    stock_mib, our_mib = (max(run.peaks) / 2**20 for run in (stock, ours))
    return [name, f"{stock_mib:.1f}", f"{our_mib:.1f}", f"{our_mib / stock_mib:.3f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", type=int, metavar="ROW")
    wanted = parser.parse_args().rows
    if unknown := [row for row in wanted if not 1 <= row <= len(ROWS)]:
        parser.error(f"there is no row {unknown[0]}. They run from 1 to {len(ROWS)}.")
    names = [name for number, name in enumerate(ROWS, 1) if number in wanted or not wanted]
    print_table("Peak memory", ["case", "stock, MiB", "`fp4`, MiB", "over stock"], map(measure, names))


if __name__ == "__main__":
    main()
