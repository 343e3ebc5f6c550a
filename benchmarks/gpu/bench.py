"""Timing and checks for the GPU benchmarks."""

from __future__ import annotations

from collections.abc import Callable

import torch

from benchmarks.gpu.cards import Card
from benchmarks.gpu.clocks import back_to_back_ms, device_ms
from harness.guarded import guarded_torch_ops
from harness.mirror import Mirror
from harness.torch_ops import TorchOps


class Bench:
    """A dry run takes the CPU's kernels and 1/64 of each size. Its times mean nothing."""

    def __init__(self, dry_run: bool, posing_as: int = 90) -> None:
        self.dry_run = dry_run
        major, minor = divmod(posing_as, 10) if dry_run else torch.cuda.get_device_capability()
        self.card = Card(10 * major + minor)
        self.device = "cpu" if dry_run else "cuda"
        self.ops = TorchOps(self.device)
        self.mirror = Mirror(guarded_torch_ops(self.device))
        self._cache_flusher = self.ops.empty([self.size(16384) ** 2], "uint8")
        source, copy = (self.random(self.size(32768), self.size(16384)) for _ in range(2))
        self.copy_rate = 2 * source.nbytes / self.time(lambda: copy.copy_(source))  # bytes a millisecond

    def size(self, full: int) -> int:
        return -(-full // 1024) * 16 if self.dry_run else full

    def random(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, device=self.device, dtype=torch.bfloat16)

    def compile(self, function: Callable) -> Callable:
        torch._dynamo.reset()
        return function if self.dry_run else torch.compile(function, dynamic=False)

    def time(self, work: Callable[[], object]) -> float:
        """Return the median GPU time in ms, from a cold L2 cache."""
        return device_ms(work, self.device, self._cache_flusher)

    def wall_time(self, work: Callable[[], object]) -> float:
        """Return a step's ms back to back, host included, once the power limit has set the clock."""
        count = 1 if self.dry_run else max(int(1e3 / self.time(work)), 2)
        return back_to_back_ms(work, self.device, count)

    def check_against_cpu(self, op: str, inputs: dict, options: dict) -> None:
        arrays = {name: self.mirror.other.download(x) for name, x in inputs.items() if x is not None}
        self.mirror.run(op, arrays, **options)

    def time_op(self, op: str, inputs: dict, options: dict) -> tuple[float, float]:
        """Return the time, and the share of copy bandwidth with each input and output counted once."""
        outputs = self.ops.run(op, inputs, **options)
        moved = sum(x.nbytes for x in (*inputs.values(), *outputs.values()) if x is not None)
        ms = self.time(lambda: self.ops.run(op, inputs, **options))
        return ms, moved / ms / self.copy_rate


def relative_error(got: torch.Tensor, wanted: torch.Tensor) -> float:
    return float((got.detach().float() - wanted.float()).norm() / wanted.float().norm())


def check(name: str, got: torch.Tensor, wanted: torch.Tensor, limit: float) -> None:
    if not (error := relative_error(got, wanted)) <= limit:
        raise AssertionError(f"{name} is off by {error:.3g}, and the limit is {limit}.")
