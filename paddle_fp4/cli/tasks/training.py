"""The work of `train` and `compare`: one or more runs under PaddleNLP's Trainer."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import paddle

from paddle_fp4.cli import checkpoints, inputs, ownership, results
from paddle_fp4.cli.tasks import Worker, corpus, models, train_keys
from paddle_fp4.cli.tasks.metrics import Metrics, ResourceUsage
from paddle_fp4.cli.tasks.run_folder import FolderStart
from paddle_fp4.cli.tasks.trainer import RunTrainer, TokenMean, evaluate, has_finite_weights, wait_for_ranks
from paddle_fp4.config import files
from paddle_fp4.config.errors import ConfigError
from paddle_fp4.config.libraries import PADDLENLP
from paddle_fp4.config.options import OPTIONS, UNSET, Keys, parse_keys, with_environment
from paddle_fp4.core.settings import Settings
from paddle_fp4.integrations import model_files, patches
from paddle_fp4.integrations.reader import tokenizer
from paddle_fp4.integrations.trainer.distill import obstacles
from paddle_fp4.integrations.trainer.prepare import prepare_with
from paddle_fp4.integrations.trainer.record import recipes_of
from paddle_fp4.integrations.trainer.teacher import Teacher
from paddle_fp4.paddle_api import pickles


def run(jobs: list[dict[str, Any]], worker: Worker) -> list[dict[str, Any]]:
    patches.enable_fleet_on_cpu()
    summaries = []
    for number, job in enumerate(jobs):
        # Checkpoints hold optimizer state by parameter name, so every run must name them from zero.
        with paddle.utils.unique_name.guard():
            summaries.append(_train(job, worker, worker.scratch / f"model{number}"))
    return summaries


def _train(job: dict[str, Any], worker: Worker, new_model_folder: Path) -> dict[str, Any]:
    parsed = train_keys.parse(job["settings"])
    model_args, data_args, args = parsed.model, parsed.data, parsed.training
    fp4_keys = with_environment(parse_keys(job["flags"]))
    fp4_keys["fp4_recipe"] = fp4_keys.get("fp4_recipe") or inputs.recipe_of(fp4_keys).name
    options = {key: fp4_keys[key] for key in OPTIONS if fp4_keys.get(key, UNSET) != UNSET}
    keys = options | parsed.config | {"nproc": job["nproc"]}
    recipe = options.pop("fp4_recipe")
    label = job.get("label") or recipe
    folder, length, batch = Path(args.output_dir), data_args.max_seq_length, data_args.global_batch_size

    worker.progress(f"{label}: loading the model and the text")
    source = Path(
        job["model_folder"] or _save_new_model(model_args, length, args.seed, worker.rank, new_model_folder)
    )
    new_base = source if model_args.lora and not job["model_folder"] else None
    model = trained = _load_model(str(source), length, model_args, args)
    for note in (*parsed.notes, *_unused_model_keys(job["settings"], model_args, model.config)):
        worker.note(note)
    # Read now: a file that can't be copied is refused before training, not at the first checkpoint.
    extra_files = model_files.gather(model_files.search_folders(source)).contents
    text_tokenizer = tokenizer.require(model_files.search_folders(source), PADDLENLP, model.config.vocab_size)
    prompt_start = text_tokenizer.prompt_start
    if args.resume_from_checkpoint:
        checkpoint = Path(args.resume_from_checkpoint)
        _check_checkpoint(checkpoint, model.config, args)
        if new_base is not None:
            _check_same_base(checkpoint, keys)
        prompt_start = tuple((checkpoints.read_record(checkpoint) or {}).get("prompt_start", ()))
    passages = inputs.read_passages(job.get("text") or data_args.data or None)
    text = corpus.tokenize(
        passages, text_tokenizer.encode, prompt_start=prompt_start, vocab_size=model.config.vocab_size
    )
    windows, held_out = corpus.split_windows(
        text, data_args.data or "the built-in text", length, batch, args.max_steps, args.seed
    )
    if model_args.lora:
        base = model_args.model_name_or_path or str(folder.resolve() / results.BASE)
        trained = models.add_lora(model, model_args.lora_rank, args.seed, base)

    mean = TokenMean(windows, held_out, batch)
    metrics = Metrics(worker, f"{label}: step", folder, batch * length, mean)
    # The folder is ready before the metrics' first line, and before the callbacks of the FP4 keys run.
    callbacks = [mean, metrics, FolderStart(worker, keys, new_base)]
    trainer = RunTrainer(
        trained, args=args, train_dataset=windows, eval_dataset=held_out, callbacks=callbacks
    )
    trainer.run_record = {
        "settings": keys,
        "text_checksum": job["text_checksum"],
        "prompt_start": prompt_start,
    }
    trainer.extra_files, trainer.fp4_tokenizer = extra_files, text_tokenizer
    usage = ResourceUsage(trainer, model)
    trainer.add_callback(usage)
    report = prepare_with(fp4_keys, trainer)
    assert report is not None
    # `compare` sets up its later runs first, so that a bad key stops it before any training.
    if job.get("check_only"):
        return {}
    mean.attach(trainer, model)
    summary = {
        "model": model.config.model_type + (" with LoRA" if model_args.lora else ""),
        "device": args.device,
        "degrees": _degrees(args),
        "recipe": label,
        "options": options,
        "converted_layers": len(report.converted),
        "steps": args.max_steps,
        "output_dir": str(folder),
    }

    if job["model_folder"] and not args.resume_from_checkpoint and args.pipeline_parallel_degree <= 1:
        worker.progress(f"{label}: evaluating before training")
        summary |= {
            f"{key}_before": value for key, value in evaluate(trainer, _teacher(trainer, fp4_keys)).items()
        }
    with pickles.restrict_paddle_load():
        trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
    worker.progress(f"{label}: evaluating and saving")
    summary |= evaluate(trainer, _teacher(trainer, fp4_keys))
    trainer.save_model(str(folder / results.MODEL), merge_tensor_parallel=args.tensor_parallel_degree > 1)
    summary["weights_are_finite"] = has_finite_weights(trained)
    if not summary["weights_are_finite"]:
        worker.note(
            f"{label}: training diverged. The model in {folder} has NaN or infinite weights, "
            "whatever its losses say. Try a lower learning_rate."
        )
    # A summary says that the run is complete, so it comes after every rank's files.
    wait_for_ranks()
    if worker.rank == 0:
        model_files.write(extra_files, folder / results.MODEL)
        ownership.list_files(folder / results.MODEL)
        summary |= metrics.summary(args.max_steps) | usage.figures
        results.write(folder / results.SUMMARY, summary)
    return summary


def _teacher(trainer: RunTrainer, fp4_keys: Keys) -> Teacher | None:
    """The model that the held-out KL is measured from: the teacher, or else the run's model unquantized."""
    settings = Settings.parse(fp4_keys)
    if settings.distill:
        return trainer.fp4_teacher
    if any(obstacles(trainer, settings)) or all(r.name == "off" for r in recipes_of(trainer.model).values()):
        return None
    return Teacher.unquantized(trainer.model)


def _unused_model_keys(given: dict[str, Any], model_args: models.ModelArguments, config: Any) -> list[str]:
    notes = [
        f"{key}={given[key]} has no effect: the model that was given has {getattr(config, key, None)}."
        for key in train_keys.SHAPE
        if given.get(key) is not None
        and str(getattr(model_args, key)).lower() != str(getattr(config, key, None))
    ]
    if model_args.fuse_attention_ffn and config.model_type == "gpt":
        notes.append("fuse_attention_ffn has no effect on a GPT, whose MLP has no gate.")
    return notes


def _check_same_base(checkpoint: Path, keys: dict[str, Any]) -> None:
    """A new model under LoRA is not in the checkpoint: it is drawn again, and must come out the same."""
    recorded = (checkpoints.read_record(checkpoint) or {}).get("settings", {})
    # A GPT has a weight for each position.
    for key in ("seed", "max_seq_length") if keys["model_type"].lower() == "gpt" else ("seed",):
        if recorded.get(key, keys[key]) != keys[key]:
            raise ConfigError(
                f"{checkpoint} adapts a base model that was made with {key}={recorded[key]}, "
                f"and this run has {keys[key]}. They must be the same."
            )


def _check_checkpoint(checkpoint: Path, model_config: Any, args: Any) -> None:
    """Check the checkpoint's own files against this run, since old checkpoints record no settings."""
    if (step := checkpoints.step_of(checkpoint)) >= args.max_steps:
        raise ConfigError(f"{checkpoint} has already done {step} steps. Raise --steps.")
    config_path = checkpoint / "config.json"
    saved = files.read_config(config_path) if config_path.exists() else {}
    keys = (*train_keys.SHAPE, "rope_theta", "rope_scaling_type")
    pairs = {key: (saved[key], getattr(model_config, key, None)) for key in keys if key in saved}
    for path in checkpoint.glob("rng_state*.pth"):
        pairs["nproc"] = (int(path.stem.removeprefix("rng_state").strip("_") or 1), args.world_size)
    for key, (old, new) in pairs.items():
        if old != new:
            raise ConfigError(f"{checkpoint} has {key}={old}, and this run has {new}. They must be the same.")
    if paddle.distributed.get_rank() == 0:  # Refuse a bad pickle before the folder is changed.
        for path in checkpoint.iterdir():
            if path.suffix in checkpoints.PICKLES:
                pickles.load(path)


def _save_new_model(
    model_args: models.ModelArguments, length: int, seed: int, rank: int, new_model_folder: Path
) -> Path:
    """Have the first rank save a new model, and return the folder that all ranks load it from."""
    if rank == 0:
        models.save_new_model(new_model_folder, model_args, length, seed)
    wait_for_ranks()
    return new_model_folder


def _load_model(source: str, length: int, model_args: models.ModelArguments, args: Any) -> Any:
    half = "bfloat16" if args.bf16 else "float16" if args.fp16 else None
    dtype = half if half and args.fp16_opt_level == "O2" else "float32"
    if dtype != "float32" and args.device == "cpu":
        raise ConfigError(f"Paddle cannot run a {dtype} model on the CPU. Leave out fp16_opt_level=O2.")
    return models.load_model(
        source,
        length,
        dtype,
        tensor_parallel_degree=max(args.tensor_parallel_degree, 1),
        tensor_parallel_rank=args.tensor_parallel_rank,
        pipeline_parallel_degree=max(args.pipeline_parallel_degree, 1),
        sequence_parallel=args.sequence_parallel,
        recompute=args.recompute,
        fuse_attention_qkv=model_args.fuse_attention_qkv,
        fuse_attention_ffn=model_args.fuse_attention_ffn,
        **({"use_flash_attention": True} if model_args.use_flash_attention else {}),
    )


def _degrees(args: Any) -> dict[str, int]:
    degrees = {
        "tensor and sequence" if args.sequence_parallel else "tensor": args.tensor_parallel_degree,
        "pipeline": args.pipeline_parallel_degree,
        "sharding": args.sharding_parallel_degree,
        "data": args.data_parallel_degree,
    }
    return {kind: max(degree, 1) for kind, degree in degrees.items()}
