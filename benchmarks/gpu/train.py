"""Trains a byte-level transformer through the kernels and in bf16, and compares validation losses.

    python -m benchmarks.gpu.train [--size 109m] [--recipes fp4,fp8,schedule] [--steps 1000] [--dry-run]

`schedule` is the example in docs/recipes.md. The text is torch's own Python source.
It needs torch and no Paddle.
"""

from __future__ import annotations

import argparse
import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

from benchmarks.gpu.model import Bf16Linear, Block, KernelLinear, MakeLinear, initialize, normalize
from benchmarks.tables import print_table
from harness.torch_ops import TorchOps
from paddle_fp4.core.recipe import PRESETS, resolve

SEEDS = (0, 1)
VALIDATION_BATCHES = 16
# The first recipe, the share of the run that it takes, and the second.
SCHEDULE = "fp4", 0.7, "fp4:dge=0"


@dataclass(frozen=True)
class Size:
    width: int = 512
    layers: int = 4
    length: int = 256
    batch: int = 64
    steps: int = 1000
    learning_rate: float = 1.5e-3
    warmup: float = 0.08


SIZES = {"14m": Size(), "109m": Size(1024, 8, 512, 32, steps=1500, learning_rate=6e-4, warmup=0.1)}
DRY_RUN = Size(width=128, layers=1, length=32, batch=8, steps=20)


class Model(nn.Module):
    def __init__(self, make: MakeLinear, size: Size) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, size.width)
        self.positions = nn.Parameter(torch.empty(size.length, size.width))
        self.blocks = nn.Sequential(
            *(Block(make, size.width, 3 * size.width, 8, 8) for _ in range(size.layers))
        )
        self.head = Bf16Linear(size.width, 256)

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        """Return the loss of predicting each next byte."""
        text = text.long()
        logits = self.head(normalize(self.blocks(self.embedding(text[:, :-1]) + self.positions)))
        return functional.cross_entropy(logits.float().flatten(0, 1), text[:, 1:].flatten())


def load_batches(size: Size) -> torch.Tensor:
    text = b"".join(path.read_bytes() for path in sorted(Path(torch.__file__).parent.rglob("*.py")))
    count = len(text) // (size.length + 1) // size.batch * size.batch
    lines = torch.frombuffer(bytearray(text), dtype=torch.uint8)[: count * (size.length + 1)].view(count, -1)
    order = torch.randperm(count, generator=torch.Generator().manual_seed(0))
    return lines[order].unflatten(0, (-1, size.batch))


def train(ops: TorchOps, name: str, size: Size, batches: torch.Tensor, steps: int, seed: int) -> float:
    first, share, second = SCHEDULE if name == "schedule" else (name, 1, name)
    make = Bf16Linear if name == "bf16" else partial(KernelLinear, ops, first)
    torch.manual_seed(seed)
    model = initialize(Model(make, size)).to(batches.device)
    validation, training = batches[:VALIDATION_BATCHES], batches[VALIDATION_BATCHES:]
    optimizer = torch.optim.AdamW(model.parameters(), size.learning_rate, betas=(0.9, 0.95), weight_decay=0.1)

    def rate(step: int) -> float:
        return min((step + 1) / (size.warmup * steps), 0.55 + 0.45 * math.cos(math.pi * step / steps))

    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, rate)
    for step in range(steps):
        if step == round(share * steps):
            for block in model.blocks:
                block.set_recipe(second)
        model(training[step % len(training)]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    with torch.no_grad():
        return statistics.mean(float(model(batch)) for batch in validation)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--size", choices=SIZES, default="14m", help="the number of parameters")
    parser.add_argument(
        "--recipes", default="fp4", help=f"any of {','.join(PRESETS)}, with options as in fp4:dge=0; schedule"
    )
    parser.add_argument("--steps", type=int, help="default: 1000, or 1500 at 109m, or 20 in a dry run")
    parser.add_argument("--dry-run", action="store_true", help="try the script on the CPU, with a tiny model")
    arguments = parser.parse_args()
    recipes = arguments.recipes.split(",")
    try:
        for recipe in set(recipes) - {"schedule"}:
            resolve(recipe)
    except ValueError as error:
        parser.error(str(error))
    if not arguments.dry_run and not torch.cuda.is_available():
        parser.error("torch finds no GPU. --dry-run tries the script without one.")

    ops = TorchOps("cpu" if arguments.dry_run else "cuda")
    size = DRY_RUN if arguments.dry_run else SIZES[arguments.size]
    steps = arguments.steps or size.steps
    batches = load_batches(size).to(ops.device)
    losses: dict[str, list[float]] = {name: [] for name in ("bf16", *recipes)}

    def runs() -> Iterator[tuple[object, ...]]:
        # Seed by seed, so that a run that is cut short still has a comparison.
        for seed in SEEDS:
            for name, own in losses.items():
                own.append(train(ops, name, size, batches, steps, seed))
                yield name, seed, f"{own[-1]:.4f}", f"{own[-1] / losses['bf16'][-1] - 1:+.2%}"

    title = f"{'DRY RUN: ' * arguments.dry_run}Validation loss after {steps} steps on {ops.description}"
    print_table(title, ["linears", "seed", "loss", "over bf16's"], runs())
    means = {name: statistics.mean(own) for name, own in losses.items()}
    rows = ((name, f"{mean:.4f}", f"{mean / means['bf16'] - 1:+.2%}") for name, mean in means.items())
    print_table("The mean over the seeds", ["linears", "loss", "over bf16's"], rows)


if __name__ == "__main__":
    main()
