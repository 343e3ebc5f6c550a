"""The `doctor` command. The checks that need Paddle are in `tasks/diagnosis.py`."""

from __future__ import annotations

import argparse
import contextlib
import importlib.metadata
import os
import platform
from typing import Any

from paddle_fp4.cli import display, inputs, installed, ranks
from paddle_fp4.config.errors import ConfigError
from paddle_fp4.config.options import VARIABLES, unread_variables
from paddle_fp4.core.recipe import describe
from paddle_fp4.core.settings import Settings
from paddle_fp4.integrations import startup
from paddle_fp4.version import __version__

_CONNECTIONS = "CUDA_DEVICE_MAX_CONNECTIONS"
_OTHER_VARIABLES = (_CONNECTIONS, "PADDLE_FP4_GEMM", "PADDLE_FP4_NO_FP8")
_DISTRIBUTIONS = ("paddlepaddle", "paddlepaddle-gpu", "paddlenlp", "paddleformers")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--nproc",
        type=inputs.positive_int,
        default=1,
        metavar="N",
        help="check the backends on N ranks (default: 1)",
    )
    parser.add_argument(
        "--verify",
        action="store_true",
        help="compare every recipe and the optimizer with a reference on the CPU",
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def execute(args: argparse.Namespace) -> int:
    """Show the device, the Paddle build, the kernels and backends in use, and why the others are not.

    It also checks one quantized layer against Paddle's own, warns of settings that would have no effect,
    and exits with 1 if something is wrong. With --verify it compares every recipe, and the optimizer, with a
    reference on the CPU.
    """
    report: dict[str, Any] = {
        "versions": _versions(),
        "flags": {name: os.environ[name] for name in (*VARIABLES, *_OTHER_VARIABLES) if name in os.environ},
        "startup_hook": startup.state(),
        "problems": [],
    }
    try:
        recipe = inputs.recipe_of({})
        report["recipe"] = recipe.name
        report |= ranks.run_task("diagnosis", {"recipe": describe(recipe), "verify": args.verify}, args.nproc)
    except (ConfigError, ranks.WorkerError) as error:
        report["problems"].append(" ".join(str(error).split()))
    report["problems"] += installed.import_problems()
    if {"paddlepaddle", "paddlepaddle-gpu"} <= report["versions"].keys():
        report["problems"].append("Two Paddle builds overwrite each other. Uninstall both, then install one.")
    report["warnings"] = _warnings(report)
    report["notes"] = [*report.get("notes", ()), *_notes(report)]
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


def _warnings(report: dict[str, Any]) -> list[str]:
    """Settings that are valid, but won't do what their user expects."""
    warnings = unread_variables({})
    # PaddleNLP reads the NPU flags itself.
    fp4_flags = [name for name in report["flags"] if name.startswith(("FLAGS_FP4_", "MSAMP_"))]
    if fp4_flags and report["startup_hook"] != "enabled":
        warnings.append(
            f"A stock PaddleNLP script won't read {', '.join(fp4_flags)}, since the start-up hook is off. "
            "Run `paddle-fp4 enable`, or start the script with `paddle-fp4 run`."
        )
    if fp4_flags and "recipe" in report and Settings.parse().recipe is None:
        warnings.append(
            "No flag selects a recipe, so a script's Trainer quantizes nothing unless its config does. "
            "Set FLAGS_FP4_RECIPE."
        )
    if _gpu_backend(report) not in (None, "peer") and report["flags"].get(_CONNECTIONS, "").strip() != "1":
        warnings.append(
            f"{_CONNECTIONS} is not 1, so a GEMM may take every multiprocessor before the collective "
            f"that should overlap with it. For tensor parallelism, set {_CONNECTIONS}=1."
        )
    return warnings


def _notes(report: dict[str, Any]) -> list[str]:
    if _gpu_backend(report) != "auto":
        return []
    return [
        "On GPUs the backend auto is not fused: it runs one GEMM and one NCCL collective. Choose peer "
        "(fp4_comm) when a tensor-parallel group is within one host, and check the gain with "
        "`paddle-fp4 bench --nproc 2 --backends collective,peer`. peer has never run on a GPU."
    ]


def _gpu_backend(report: dict[str, Any]) -> str | None:
    """None where the device is not a GPU."""
    return (Settings.parse().backend or "auto") if report.get("device", "").startswith("gpu") else None


def _checks_table(checks: list[dict[str, Any]]) -> str:
    parts = list(dict.fromkeys(part for row in checks for part in row["errors"]))
    rows = [
        [
            row["name"],
            "MISMATCH" if row["fault"] else "ok",
            *(f"{row['errors'][part]:.1e}" if part in row["errors"] else "" for part in parts),
        ]
        for row in checks
    ]
    return display.table(["error against the CPU", "result", *parts], rows, 2)


def _describe(report: dict[str, Any]) -> str:
    setup = report["versions"] | {key: report[key] for key in ("build", "device", "recipe") if key in report}
    if "fastest_recipe" in report:
        setup["fastest recipe here"] = report["fastest_recipe"]
    setup["start-up hook"] = report["startup_hook"]
    sections = {"setup": setup | report["flags"], "kernels": report.get("kernels", {})}
    sections["backend"] = {
        name: why_not or "available" for name, why_not in report.get("backends", {}).items()
    }
    parts = [display.table([title, ""], list(rows.items()), 2) for title, rows in sections.items() if rows]
    if report.get("checks"):
        parts.append(_checks_table(report["checks"]))
    if "self_test_snr_db" in report:
        parts.append(
            f"An FP4 layer's output is at {report['self_test_snr_db']:.1f} dB SNR against Paddle's own."
        )
    parts += [*report["notes"], *(f"WARNING: {warning}" for warning in report["warnings"])]
    parts.append("\n".join(f"PROBLEM: {problem}" for problem in report["problems"]) or "No problems found.")
    return "\n\n".join(parts)
