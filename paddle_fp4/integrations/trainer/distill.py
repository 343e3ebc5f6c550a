"""Makes a Trainer learn from a teacher's predictions: the keys `fp4_distill` and `fp4_distill_weight`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from paddle_fp4.config.errors import ConfigError
from paddle_fp4.core.settings import Settings
from paddle_fp4.integrations.trainer.library import Callback, degree_of, logger, sharding_stages, warn
from paddle_fp4.integrations.trainer.teacher import Teacher
from paddle_fp4.paddle_api import wrap

# With these options a model computes no logits.
_FUSED_LOSSES = ("use_fused_head_and_loss_fn", "use_fused_linear_cross_entropy")


def add_teacher(trainer: Any, settings: Settings) -> None:
    """Put the teacher in `trainer.fp4_teacher` and add its loss. Call it before the model is converted."""
    if not settings.distill:
        if settings.distill_weight is not None:
            warn("fp4_distill_weight has no effect without fp4_distill.")
        return
    if obstacle := next(obstacles(trainer, settings), None):
        raise ConfigError(f"fp4_distill does not work with {obstacle}. Leave out one of them.")
    name, model = settings.distill, trainer.model
    if isinstance(name, str):
        from paddle_fp4.integrations.trainer import named_teacher  # Late: it needs more packages.

        trainer.fp4_teacher = Teacher(named_teacher.load(name, trainer), model)
    else:
        trainer.fp4_teacher = Teacher.at_start(model)
    distillation = _DistillationLoss(trainer.fp4_teacher, settings.distill_weight or 1.0)
    wrap(trainer, "compute_loss", distillation.compute_loss)
    trainer.add_callback(distillation)
    source = name if isinstance(name, str) else "the starting weights"
    logger().info(f"{distillation.weight:.0%} of the training loss is the KL from {source}, unquantized.")


def obstacles(trainer: Any, settings: Settings) -> Iterator[str]:
    """Yield each option that keeps a teacher from running beside this Trainer's model."""
    args, config = trainer.args, getattr(trainer.model, "config", None)
    yield from (f"{kind} parallelism" for kind in ("pipeline", "sep", "context") if degree_of(args, kind) > 1)
    yield from (key for key in ("use_expert_parallel", "enable_auto_parallel") if getattr(args, key, False))
    yield from (key for key in _FUSED_LOSSES if getattr(config, key, False))
    yield from (cls.__name__ for cls in type(trainer).__mro__ if cls.__name__.startswith(("DPO", "KTO")))
    if getattr(trainer, "using_fleet_model", False):
        yield "PaddleFleet's models, which run as pipelines"
    if "stage3" in sharding_stages(args):
        yield "sharding stage 3"
    if settings.freeze and not isinstance(settings.distill, str):
        yield "fp4_freeze, which drops the unquantized weights that the teacher needs"


class _DistillationLoss(Callback):
    """Mixes the KL from the teacher into the Trainer's loss."""

    def __init__(self, teacher: Teacher, weight: float) -> None:
        self.weight = weight
        self._teacher = teacher
        self._was_called = False

    def compute_loss(self, stock: Any, model: Any, inputs: Any, *args: Any, **named: Any) -> Any:
        if not model.training:  # Evaluation reports the task's loss.
            return stock(model, inputs, *args, **named)
        self._was_called = True
        result, loss = self._teacher.compare(stock, model, inputs, *args, **named)
        task, *outputs = result if isinstance(result, tuple) else (result,)
        if self.weight < 1:
            loss = self.weight * loss + (1 - self.weight) * task
        return (loss, *outputs) if outputs else loss

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if not self._was_called:
            raise ConfigError("fp4_distill does not work with a Trainer that trains without compute_loss")
