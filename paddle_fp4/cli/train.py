"""Train a PaddleNLP language model in FP4.

Any key of the config, a Trainer argument or an FP4 flag, may follow as `--key value`.
"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from paddle_fp4.cli import display, inputs, ranks, results
from paddle_fp4.core.flags import SWITCHES
from paddle_fp4.nlp import config, files
from paddle_fp4.nlp.errors import ConfigError

# Options that stand for a config key: option -> key, value's name, help.
_SHORTHANDS = {
    "--backend": ("FLAGS_FP4_COMM", "NAME", "auto, collective, pipelined, peer or mc2"),
    "--steps": ("max_steps", "N", "optimizer steps (default: 250)"),
    "--data": ("data", "FILE", "text or JSON Lines (default: Python's language reference)"),
    "--model": ("model_name_or_path", "MODEL", "a folder or Hugging Face name (default: a new small Llama)"),
    "--output-dir": ("output_dir", "DIR", "where results go (default: a new folder under runs/)"),
}
_SWITCHES = SWITCHES | {"none": False, "": False}


def add_shared_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [CONFIG] [options] [--KEY VALUE ...]"
    parser.add_argument(
        "--nproc", type=inputs.positive_int, default=1, metavar="N", help="ranks (default: 1)"
    )
    for option, (key, metavar, text) in _SHORTHANDS.items():
        parser.add_argument(option, dest=key, metavar=metavar, help=text)
    parser.add_argument("--overwrite", action="store_true", help="replace the output folder's results")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.set_defaults(overrides=[])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--recipe", metavar="NAME", help="fp4 (default), fp8, msamp, mxfp4, nvfp4 or off")
    add_shared_arguments(parser)
    parser.add_argument(
        "--resume",
        nargs="?",
        const=True,
        metavar="CHECKPOINT",
        help="go on (default: from the newest checkpoint)",
    )


def gather_settings(args: argparse.Namespace) -> tuple[dict[str, Any], dict[str, Any]]:
    """The flags and the other keys: options first, then `--key value` arguments, then the config."""
    words = list(args.overrides)
    layers = [files.read_config(words.pop(0))] if words and not words[0].startswith("-") else []
    layers.append(config.arguments_to_config(words))
    layers.append({key: getattr(args, key) for key, _, _ in _SHORTHANDS.values()})
    flags: dict[str, Any] = {}
    settings: dict[str, Any] = {}
    for layer in layers:
        ours, others = config.split_config(layer)
        flags |= ours
        settings |= files.unique((key.lower(), value) for key, value in others.items() if value is not None)
    ranks.require("paddlenlp", "nlp")
    for key in ("data", "model_name_or_path", "output_dir"):
        if isinstance(settings.get(key), list | dict):
            raise ConfigError(f"{key} must be one path, not {settings[key]!r}. Quote a path that has spaces.")
    if "data" in settings:
        settings["data"] = str(Path(str(settings["data"])).expanduser())
        inputs.read_passages(settings["data"])
    overwrite = _switch_or_text(settings.pop("overwrite_output_dir", False))
    if not isinstance(overwrite, bool):
        raise ConfigError(f"overwrite_output_dir={overwrite!r} must be true or false")
    settings["overwrite_output_dir"] = args.overwrite or overwrite
    return flags, settings


def _switch_or_text(value: Any) -> bool | str:
    return _SWITCHES.get(str(value).strip().lower(), str(value))


def output_folder(settings: dict[str, Any], command: str) -> Path:
    return Path(str(settings.get("output_dir") or results.new_folder(command))).expanduser()


def make_job(flags: dict[str, Any], settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Check one run's recipe, folder, checkpoint and model, and describe it for the workers."""
    inputs.recipe_of(flags)
    settings = settings | {"output_dir": str(folder)}
    resume = _switch_or_text(settings.pop("resume_from_checkpoint", False))
    checkpoint = results.find_checkpoint(folder, resume) if resume else None
    if checkpoint is not None:
        settings["resume_from_checkpoint"] = str(checkpoint)
    if checkpoint is None or checkpoint.parent != folder.resolve():
        sources = [Path(str(settings[key])) for key in ("data", "model_name_or_path") if key in settings]
        results.check_unused(folder, settings["overwrite_output_dir"], sources)
    if "model_name_or_path" in settings:
        settings["model_name_or_path"] = inputs.find_model(str(settings["model_name_or_path"]))
    return {"flags": flags, "settings": settings}


def run_jobs(jobs: list[dict[str, Any]], nproc: int, folder: Path) -> list[dict[str, Any]]:
    results.create(folder)
    on_cpu = str(jobs[0]["settings"].get("device")).lower() == "cpu"
    return ranks.run_task("training", jobs, nproc, folder / results.LOGS, cpu=on_cpu)


def execute(args: argparse.Namespace) -> None:
    flags, settings = gather_settings(args)
    if args.recipe is not None:
        flags["FLAGS_FP4_RECIPE"] = args.recipe
    if args.resume is not None:
        settings["resume_from_checkpoint"] = args.resume
    folder = output_folder(settings, "train")
    (summary,) = run_jobs([make_job(flags, settings, folder)], args.nproc, folder)
    if args.json:
        display.print_json(summary)
    else:
        print(_describe(summary))


def bytes_beside_bf16(summary: dict[str, Any], kind: str) -> str:
    actual, bf16 = summary[f"{kind}_bytes"], summary[f"{kind}_bf16_bytes"]
    return f"{display.size(actual)} (bf16: {display.size(bf16)}, {actual / bf16:.0%})" if bf16 else "none"


def _describe(summary: dict[str, Any]) -> str:
    layout = ", ".join(
        f"{kind} parallel {degree}" for kind, degree in summary["degrees"].items() if degree > 1
    )
    before = summary.get("held_out_loss_before")
    rows = {
        "model": f"{summary['model']}, {summary['parameters'] / 1e6:.1f}M parameters a rank",
        "device": ", ".join(filter(None, [summary["device"], layout])),
        "recipe": f"{summary['recipe']}, in {summary['converted_layers']} layers",
        "loss": f"{summary['loss']:.4f} at step {summary['steps']} (mean of the last ten)",
        "held-out loss": f"{summary['held_out_loss']:.4f}" + (f" (before: {before:.4f})" if before else ""),
        "tokens a second": f"{summary['tokens_per_second']:,.0f}",
        "saved a step": bytes_beside_bf16(summary, "saved"),
        "gathered a step": bytes_beside_bf16(summary, "gathered"),
        "results": summary["output_dir"],
    }
    return "\n".join(f"{name:<17}{value}" for name, value in rows.items())
