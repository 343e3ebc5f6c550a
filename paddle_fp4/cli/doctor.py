"""Show the device, the Paddle build, the kernels and backends in use, and why the others are not.

It also checks one quantized layer against Paddle's own, and exits with 1 if something is wrong.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.metadata
import os
import platform
from typing import Any

from paddle_fp4.cli import display, inputs, ranks
from paddle_fp4.core import flags
from paddle_fp4.nlp.errors import ConfigError
from paddle_fp4.version import __version__

_DISTRIBUTIONS = ("paddlepaddle", "paddlepaddle-gpu", "paddlenlp", "paddleformers")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--nproc",
        type=inputs.positive_int,
        default=1,
        metavar="N",
        help="ask the backends on N ranks (default: 1)",
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def execute(args: argparse.Namespace) -> int:
    report: dict[str, Any] = {
        "versions": _versions(),
        "flags": {name: os.environ[name] for name in flags.FLAGS if name in os.environ},
        "problems": [],
    }
    try:
        report["recipe"] = inputs.recipe_of({}).name
        report |= ranks.run_task("diagnosis", None, args.nproc)
    except (ConfigError, ranks.WorkerError) as error:
        report["problems"].append(" ".join(str(error).split()))
    if {"paddlepaddle", "paddlepaddle-gpu"} <= report["versions"].keys():
        report["problems"].append("Two Paddle builds overwrite each other. Uninstall both, then install one.")
    if args.json:
        display.print_json(report)
    else:
        print(_describe(report))
    return 1 if report["problems"] else 0


def _versions() -> dict[str, str]:
    versions = {"paddle-fp4": __version__, "python": platform.python_version()}
    for name in _DISTRIBUTIONS:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def _describe(report: dict[str, Any]) -> str:
    setup = report["versions"] | {key: report[key] for key in ("build", "device", "recipe") if key in report}
    sections = {"setup": setup | report["flags"], "kernels": report.get("kernels", {})}
    sections["backend"] = {
        name: why_not or "available" for name, why_not in report.get("backends", {}).items()
    }
    parts = [display.table([title, ""], list(rows.items()), 2) for title, rows in sections.items() if rows]
    if "self_test_snr_db" in report:
        parts.append(
            f"An FP4 layer's output is at {report['self_test_snr_db']:.1f} dB SNR against Paddle's own."
        )
    parts.append("\n".join(f"PROBLEM: {problem}" for problem in report["problems"]) or "No problems found.")
    return "\n\n".join(parts)
