"""Time fp4.AdamW's step on the CPU beside paddle.optimizer.AdamW's, and print a Markdown table.

Usage: python -m benchmarks.optimizer [--repeats N]. OMP_NUM_THREADS sets the threads of both sides.
"""

from __future__ import annotations

import argparse
from typing import Any

import paddle

import paddle_fp4 as fp4
from benchmarks.tables import print_table
from benchmarks.timing import cpu_clock, median_ms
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

    def weight(self) -> paddle.Tensor:
        return self.model[0].weight.detach().astype("float32").clone()

    def time_step(self) -> float:
        """Compute new gradients, and return the CPU time of the optimizer's step alone."""
        self.optimizer.clear_grad(set_to_zero=False)
        for layer in self.model:
            paddle.autograd.backward([layer(self.x)], [self.grad])
        return cpu_clock(self.optimizer.step)


def compare(model: str, clips: bool, repeats: int) -> list[str]:
    count, width = MODELS[model]
    sides = {name: Side(count, width, clips, *settings) for name, settings in SIDES.items()}
    stock, *ours = median_ms(sides, repeats, clock=Side.time_step).values()
    wanted, *moves = (side.weight() - side.start for side in sides.values())
    if not all((move - wanted).norm() < 0.2 * wanted.norm() for move in moves):
        raise SystemExit("The weights did not move as under Paddle's AdamW, so the times mean nothing.")
    label = f"{model}, clipped" if clips else model
    return [label, f"{stock:.1f}", *(f"{ms:.1f} ({stock / ms:.2f}x)" for ms in ours)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=9)
    repeats = parser.parse_args().repeats
    paddle.set_device("cpu")
    rows = (compare(model, clips, repeats) for model in MODELS for clips in (False, True))
    print_table("The optimizer's step", ["CPU ms a step (speed over Paddle's)", *SIDES], rows)


if __name__ == "__main__":
    main()
