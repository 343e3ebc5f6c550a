"""One or more training runs under PaddleNLP's Trainer."""

from __future__ import annotations

import json
import shutil
import statistics
import time
from pathlib import Path
from typing import Any

import paddle
from paddlenlp.trainer import Trainer, TrainerCallback
from paddlenlp.utils.batch_sampler import DistributedBatchSampler

from paddle_fp4.cli import inputs, results
from paddle_fp4.cli.tasks import corpus, models, settings
from paddle_fp4.cli.worker import Worker
from paddle_fp4.core.meter import meter
from paddle_fp4.nlp import config, hooks
from paddle_fp4.nlp.errors import ConfigError
from paddle_fp4.nlp.trainer import prepare

_COUNTERS = ("saved_bytes", "saved_bf16_bytes", "gathered_bytes", "gathered_bf16_bytes")


class _OrderedTrainer(Trainer):
    """Takes windows in order, as they are already random. The stock shuffle differs with the rank count."""

    def _get_train_sampler(self) -> Any:
        args = self.args
        return DistributedBatchSampler(
            self.train_dataset, args.per_device_train_batch_size, args.dataset_world_size, args.dataset_rank
        )


class _Recorder(TrainerCallback):
    """Writes the metrics file and measures steps alone, without evaluation and saving."""

    def __init__(self, worker: Worker, label: str, folder: Path, tokens_per_step: int) -> None:
        self._worker, self._label, self._folder, self._tokens = worker, label, folder, tokens_per_step
        self._started = 0.0
        self.seconds: list[float] = []
        self.counters: dict[str, int] = {}

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._worker.rank == 0:
            results.drop_steps_after(self._folder, state.global_step)

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        meter.reset()
        self._started = time.perf_counter()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if paddle.get_device() != "cpu":
            paddle.device.synchronize()
        self.seconds.append(time.perf_counter() - self._started)
        self.counters = {name: getattr(meter, name) for name in _COUNTERS}
        control.should_log |= state.global_step == state.max_steps

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if "loss" not in logs or self._worker.rank != 0:
            return
        row = {"step": state.global_step, "loss": logs["loss"], "learning_rate": logs["learning_rate"]}
        row["tokens_per_second"] = round(self._tokens / self.seconds[-1], 1)
        with (self._folder / results.METRICS).open("a") as metrics:
            print(json.dumps(row), file=metrics)
        note = f"loss {row['loss']:.4f}  {row['tokens_per_second']:,.0f} tokens/s"
        self._worker.progress(self._label, state.global_step, state.max_steps, note)

    def tokens_per_second(self) -> float:
        # The first step also loads the kernels.
        return self._tokens / statistics.fmean(self.seconds[1:] or self.seconds)


def run(jobs: list[dict[str, Any]], worker: Worker) -> list[dict[str, Any]]:
    hooks.enable_fleet_on_cpu()
    summaries = []
    for number, job in enumerate(jobs):
        # Checkpoints hold optimizer state by parameter name, so every run must name them from zero.
        with config.exported(job["flags"]), paddle.utils.unique_name.guard():
            if config.requested_recipe() is None:
                config.export({"FLAGS_FP4_RECIPE": "fp4"})
            label = job.get("label") or inputs.recipe_of({}).name
            summaries.append(_train(job["settings"], worker, label, worker.scratch / f"model{number}"))
    return summaries


def _train(keys: dict[str, Any], worker: Worker, label: str, staging: Path) -> dict[str, Any]:
    model_args, data_args, args = settings.parse(keys)
    folder, length, batch = Path(args.output_dir), data_args.max_seq_length, data_args.global_batch_size
    _check_steps_remain(args)
    worker.progress(f"{label}: loading the model and the text")
    weights = _stage_weights(model_args, length, args.seed, worker.rank, staging)
    source = model_args.model_name_or_path or weights
    stream = corpus.tokenize(inputs.read_passages(data_args.data or None), models.load_encoder(source))
    windows, held_out = corpus.split_windows(
        stream, data_args.data or "the built-in text", length, batch, args.max_steps, args.seed
    )
    model = _load_model(weights, length, model_args, args)
    recorder = _Recorder(worker, f"{label}: step", folder, batch * length)
    trainer = _OrderedTrainer(
        model, args=args, train_dataset=windows, eval_dataset=held_out, callbacks=[recorder]
    )
    report = prepare(trainer)
    assert report is not None
    summary = {
        "model": model.config.model_type + (" with LoRA" if model_args.lora else ""),
        "parameters": sum(parameter.size for parameter in model.parameters()),
        "device": args.device,
        "degrees": _degrees(args),
        "recipe": label,
        "converted_layers": len(report.converted),
        "steps": args.max_steps,
        "output_dir": str(folder),
    }

    resumes_here = (
        args.resume_from_checkpoint and Path(args.resume_from_checkpoint).parent == folder.resolve()
    )
    # Only now, when the input has proved good, do the earlier results go.
    if worker.rank == 0 and args.overwrite_output_dir and not resumes_here:
        results.clear(folder)
    if (
        model_args.model_name_or_path
        and not args.resume_from_checkpoint
        and args.pipeline_parallel_degree <= 1
    ):
        worker.progress(f"{label}: evaluating before training")
        summary["held_out_loss_before"] = trainer.evaluate()["eval_loss"]
    trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
    worker.progress(f"{label}: evaluating and saving")
    summary["held_out_loss"] = trainer.evaluate()["eval_loss"]
    summary |= {"tokens_per_second": recorder.tokens_per_second(), **recorder.counters}
    trainer.save_model(str(folder / results.MODEL), merge_tensor_parallel=args.tensor_parallel_degree > 1)
    if worker.rank == 0:
        for path in Path(source).iterdir():
            if path.is_file() and ("token" in path.name or path.name.startswith(("vocab", "merges"))):
                shutil.copyfile(path, folder / results.MODEL / path.name)
        rows = results.read_lines(folder / results.METRICS)
        summary["loss"] = statistics.fmean(row["loss"] for row in rows if row["step"] > args.max_steps - 10)
        (folder / results.SUMMARY).write_text(json.dumps(summary, indent=2) + "\n")
    _wait_for_ranks()
    return summary


def _check_steps_remain(args: Any) -> None:
    if args.resume_from_checkpoint:
        step = json.loads(Path(args.resume_from_checkpoint, "trainer_state.json").read_text())["global_step"]
        if step >= args.max_steps:
            raise ConfigError(f"{args.resume_from_checkpoint} has already done {step} steps. Raise --steps.")


def _stage_weights(
    model_args: models.ModelArguments, length: int, seed: int, rank: int, staging: Path
) -> str:
    """The folder of unsplit Paddle weights that every rank starts from."""
    source = model_args.model_name_or_path
    if source and not models.has_torch_weights(source):
        return source
    if rank == 0 and source:
        models.save_converted_model(staging, source)
    elif rank == 0:
        models.save_new_model(staging, model_args, length, seed)
    _wait_for_ranks()
    return str(staging)


def _load_model(source: str, length: int, model_args: models.ModelArguments, args: Any) -> Any:
    half = "bfloat16" if args.bf16 else "float16" if args.fp16 else None
    dtype = half if half and args.fp16_opt_level == "O2" else "float32"
    if dtype != "float32" and args.device == "cpu":
        raise ConfigError(f"Paddle cannot run a {dtype} model on the CPU. Leave out fp16_opt_level=O2.")
    model = models.load_model(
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
    )
    return models.add_lora(model, model_args.lora_rank, args.seed) if model_args.lora else model


def _degrees(args: Any) -> dict[str, int]:
    tensor = "tensor and sequence" if args.sequence_parallel else "tensor"
    degrees = (args.tensor_parallel_degree, args.pipeline_parallel_degree, args.sharding_parallel_degree)
    named = zip((tensor, "pipeline", "sharding", "data"), (*degrees, args.data_parallel_degree), strict=True)
    return {kind: max(degree, 1) for kind, degree in named}


def _wait_for_ranks() -> None:
    if paddle.distributed.get_world_size() > 1:
        paddle.distributed.barrier()
