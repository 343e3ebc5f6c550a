"""Reads a run's layout from either library's `TrainingArguments`."""

from __future__ import annotations

from typing import Any


def degree_of(args: Any, kind: str) -> int:
    # PaddleFormers renamed the arguments.
    names = ("parallel_degree", "model_parallel_size", "parallel_size")
    return max(1, *(getattr(args, f"{kind}_{name}", 1) for name in names))


def is_stage_3(args: Any) -> bool:
    return any(getattr(stage, "value", stage) == "stage3" for stage in args.sharding or ())
