"""Print the simulated device's peak memory under `fp4`, over stock's, for a Llama in bf16 O2 with main_grad.

Usage: python -m scripts.bench_memory [ROW ...]. Rows count from 1, and the default is all of them.
"""

from __future__ import annotations

import argparse
from functools import cache
from typing import Any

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", type=int, metavar="ROW")
    wanted = parser.parse_args().rows
    if unknown := [row for row in wanted if not 1 <= row <= len(ROWS)]:
        parser.error(f"there is no row {unknown[0]}. They run from 1 to {len(ROWS)}.")
    print("| case | stock, MiB | `fp4`, MiB | over stock |\n| --- | ---: | ---: | ---: |")
    for number, (name, (parts, kernels, keys)) in enumerate(ROWS.items(), 1):
        if wanted and number not in wanted:
            continue
        stock, ours = stock_run(f"o2+mg+long{parts}"), train(f"o2+mg+long{parts}", "fp4", kernels, **keys)
        if not abs(ours.losses[-1] / stock.losses[-1] - 1) < 0.05:
            raise SystemExit(f"{name}: the losses are {ours.losses}, and stock's {stock.losses}.")
        theirs, own = (max(run.peaks) / 2**20 for run in (stock, ours))
        print(f"| {name} | {theirs:.1f} | {own:.1f} | {own / theirs:.3f} |", flush=True)


if __name__ == "__main__":
    main()
