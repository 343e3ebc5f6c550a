"""Time fp4.AdamW's step on the CPU beside paddle.optimizer.AdamW's, and print a Markdown table.

Usage: python -m scripts.bench_optimizer [--repeats N]. OMP_NUM_THREADS sets the threads of both sides.
"""

from __future__ import annotations

import argparse
import statistics
import time
from typing import Any

import paddle

import paddle_fp4 as fp4
from paddle_fp4.optim import AdamW

MODELS = {"one 4096 x 4096 linear": (1, 4096), "32 linears of 256 x 256": (32, 256)}
# The optimizer, the weights' dtype, and whether the gradients are FP8. Paddle's has no bf16 step on a CPU.
SIDES = {
    "Paddle, fp32": (paddle.optimizer.AdamW, "float32", False),
    "fp32": (AdamW, "float32", False),
    "bf16": (AdamW, "bfloat16", False),
    "bf16, FP8 gradients": (AdamW, "bfloat16", True),
}


class Side:
    def __init__(self, count: int, width: int, clips: bool, cls: Any, dtype: str, fp8: bool) -> None:
        paddle.seed(0)
        self.model = paddle.nn.LayerList(fp4.Linear(width, width, recipe="off") for _ in range(count))
        self.model.to(dtype=dtype)
        self.x, self.grad = (paddle.randn([4, width]).astype(dtype) for _ in range(2))
        clip = paddle.nn.ClipGradByGlobalNorm(1.0) if clips else None
        self.optimizer = cls(1e-3, parameters=self.model.parameters(), grad_clip=clip)
        if fp8:
            self.optimizer.use_fp8_gradients(self.model)
        self.start = self.weight()
        self.times: list[float] = []

    def weight(self) -> paddle.Tensor:
        return self.model[0].weight.detach().astype("float32").clone()

    def step(self) -> None:
        self.optimizer.clear_grad(set_to_zero=False)
        for layer in self.model:
            paddle.autograd.backward([layer(self.x)], [self.grad])
        began = time.process_time()
        self.optimizer.step()
        self.times.append(1e3 * (time.process_time() - began))


def compare(count: int, width: int, clips: bool, repeats: int) -> list[str]:
    """The sides take turns, so that a change in the machine's speed falls on all alike."""
    sides = [Side(count, width, clips, *settings) for settings in SIDES.values()]
    for _ in range(repeats + 1):
        for side in sides:
            side.step()
    wanted, *moves = (side.weight() - side.start for side in sides)
    if not all((move - wanted).norm() < 0.2 * wanted.norm() for move in moves):
        raise SystemExit("The weights did not move as under Paddle's AdamW, so the times mean nothing.")
    stock, *ours = (statistics.median(side.times[1:]) for side in sides)
    return [f"{stock:.1f}", *(f"{ms:.1f} ({stock / ms:.2f}x)" for ms in ours)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=9)
    repeats = parser.parse_args().repeats
    paddle.set_device("cpu")
    print(f"| CPU ms a step (speed over Paddle's) | {' | '.join(SIDES)} |\n|{' --- |' * (len(SIDES) + 1)}")
    for name, sizes in MODELS.items():
        for clips in (False, True):
            print(f"| {name}{', clipped' * clips} | {' | '.join(compare(*sizes, clips, repeats))} |")


if __name__ == "__main__":
    main()
