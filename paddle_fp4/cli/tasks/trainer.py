"""The Trainer that `train` uses, whose batches and losses don't depend on the parallel layout."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import paddle
from paddle.distributed.fleet.meta_parallel import PipelineLayer
from paddlenlp.trainer import Trainer, TrainerCallback
from paddlenlp.utils.batch_sampler import DistributedBatchSampler

from paddle_fp4.cli import checkpoints, ownership, results
from paddle_fp4.cli.tasks.corpus import IGNORED, Windows
from paddle_fp4.integrations import model_files
from paddle_fp4.integrations.trainer.teacher import Teacher
from paddle_fp4.nn.quality import count_non_finite
from paddle_fp4.paddle_api import wrap
from paddle_fp4.paddle_api.pipeline import loss_functions_of


def wait_for_ranks() -> None:
    if paddle.distributed.get_world_size() > 1:
        paddle.distributed.barrier()


class RunTrainer(Trainer):
    run_record: dict[str, Any]  # the run's settings, for each checkpoint's run_record.json
    extra_files: dict[str, bytes]  # the starting model's tokenizer, templates and licence, by file name

    def _get_train_sampler(self) -> Any:
        """Take the windows in order, as they are already random. The stock shuffle depends on the ranks."""
        args = self.args
        return DistributedBatchSampler(
            self.train_dataset, args.per_device_train_batch_size, args.dataset_world_size, args.dataset_rank
        )

    def _maybe_log_save_evaluate(self, *arguments: Any, **options: Any) -> None:
        """Mark a checkpoint as incomplete until every rank has written its files."""
        if not self.control.should_save:
            return super()._maybe_log_save_evaluate(*arguments, **options)
        checkpoint = Path(self.args.output_dir, f"checkpoint-{self.state.global_step}")
        is_first = paddle.distributed.get_rank() == 0
        if is_first:
            checkpoints.begin(checkpoint)
        wait_for_ranks()
        super()._maybe_log_save_evaluate(*arguments, **options)
        wait_for_ranks()
        if is_first:
            model_files.write(self.extra_files, checkpoint)
            checkpoints.finish(checkpoint, self.run_record)
            ownership.list_files(checkpoint)
            super()._rotate_checkpoints(use_mtime=False, output_dir=self.args.output_dir)

    def _sorted_checkpoints(self, *arguments: Any, **options: Any) -> list[str]:
        """What `save_total_limit` may delete. The stock list also has a user's `checkpoint-100-best`."""
        found = results.checkpoints(Path(self.args.output_dir)).values()
        ours = {path for path in found if ownership.is_ours(path) and not ownership.added_file(path)}
        return [path for path in super()._sorted_checkpoints(*arguments, **options) if Path(path) in ours]

    def _rotate_checkpoints(self, *_: Any, **__: Any) -> None:
        """Do nothing yet: the last complete checkpoint must stay until all ranks have written the next."""


def evaluate(trainer: Trainer, teacher: Teacher | None) -> dict[str, float]:
    """The held-out loss, and from the same pass the KL from the teacher."""
    if teacher is None:
        return {"held_out_loss": trainer.evaluate()["eval_loss"]}
    stock, totals = trainer.compute_loss, paddle.zeros([2], "float32")

    def compute_loss(model: Any, inputs: dict[str, Any], *arguments: Any, **options: Any) -> Any:
        targets = (inputs["labels"] != IGNORED).astype("float32").sum()
        result, divergence = teacher.compare(stock, model, inputs, *arguments, **options)
        totals.add_(paddle.stack([divergence * targets, targets]))
        return result

    trainer.compute_loss = compute_loss
    loss = trainer.evaluate()["eval_loss"]
    trainer.compute_loss = stock
    if paddle.distributed.get_world_size() > 1:
        paddle.distributed.all_reduce(totals)
    total_divergence, total_targets = totals.unbind()
    return {"held_out_loss": loss, "held_out_kl": (total_divergence / total_targets).item()}


def has_finite_weights(model: paddle.nn.Layer) -> bool:
    """Whether all ranks' trained weights are finite. The loss can't tell: PaddleNLP's leaves out NaN."""
    has_bad = any(count_non_finite(weight) for weight in model.parameters() if not weight.stop_gradient)
    bad_ranks = paddle.to_tensor([float(has_bad)])
    if paddle.distributed.get_world_size() > 1:
        paddle.distributed.all_reduce(bad_ranks)
    return bad_ranks.item() == 0


class TokenMean(TrainerCallback):
    """Weights each micro-batch's loss by its target tokens, so that the Trainer's mean is one over tokens."""

    def __init__(self, windows: Windows, held_out: Windows, batch: int) -> None:
        self._windows, self._batch = windows, batch
        self._held_out_mean = held_out.count_targets(0, len(held_out)) / len(held_out)
        self._window_mean = self._held_out_mean  # targets per window, in the current step or evaluation
        self.step_targets = 0

    def attach(self, trainer: Trainer, model: Any) -> None:
        """Call it after `prepare`, so that the distillation loss is weighted too."""
        if not isinstance(model, PipelineLayer):
            return wrap(trainer, "compute_loss", self._compute_loss)
        for criterion in loss_functions_of(model):
            criterion.register_forward_post_hook(self._weigh_criterion)

    def _weigh_criterion(self, criterion: Any, inputs: tuple[Any, ...], loss: paddle.Tensor) -> paddle.Tensor:
        _logits, labels, *_ = inputs
        return self._weigh(loss, labels)

    def _compute_loss(
        self, stock: Any, model: Any, inputs: dict[str, Any], return_outputs: bool = False
    ) -> Any:
        loss, outputs = stock(model, inputs, return_outputs=True)
        loss = self._weigh(loss, inputs["labels"])
        return (loss, outputs) if return_outputs else loss

    def _weigh(self, loss: paddle.Tensor, labels: paddle.Tensor) -> paddle.Tensor:
        return loss * ((labels != IGNORED).astype("float32").sum() / (len(labels) * self._window_mean))

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        first = state.global_step * self._batch
        self.step_targets = self._windows.count_targets(first, first + self._batch)
        self._window_mean = self.step_targets / self._batch

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._window_mean = self._held_out_mean
