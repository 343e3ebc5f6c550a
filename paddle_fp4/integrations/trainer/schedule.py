"""Changes a Trainer's recipe at a given step."""

from __future__ import annotations

from typing import Any

from paddle.distributed.fleet.layers.mpu.random import RNGStatesTracker

from paddle_fp4.config.errors import ConfigError
from paddle_fp4.config.settings import Settings
from paddle_fp4.core.recipe import describe
from paddle_fp4.integrations.trainer.callback import Callback, logger
from paddle_fp4.integrations.trainer.checkpoint import best_checkpoint, detach_state
from paddle_fp4.nn.names import usual_names
from paddle_fp4.nn.report import Report


class RecipeSwitch(Callback):
    """The recipe follows from the Trainer's step alone, so a resume needs nothing stored."""

    def __init__(self, model: Any, report: Report, settings: Settings) -> None:
        if settings.freeze:
            raise ConfigError(
                "fp4_switch_step does not go with fp4_freeze: a packed weight can't change its recipe. "
                "Leave one of them out."
            )
        assert settings.switch_step is not None and settings.switch_recipe is not None
        self._model, self._when, self._recipe = model, settings.switch_step, settings.switch_recipe
        # An override holds for the whole run, unless the run stops quantizing.
        first = {
            entry.name: entry.recipe
            for entry in report.entries
            if entry.converted and (entry.override is None or self._recipe.name == "off")
        }
        names = usual_names(model)
        self._layers = [
            (layer, first[names[name]]) for name, layer in model.named_sublayers() if names[name] in first
        ]
        self._switched = False

    def _last_step_before(self, state: Any) -> int:
        return self._when if isinstance(self._when, int) else round(self._when * state.max_steps)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        step = self._last_step_before(state)
        if step >= state.max_steps:
            logger().warning(
                f"fp4_switch_step={self._when} has no effect: the run ends at step {state.max_steps}."
            )
        # Take the recipe of the last step that ran, whose state the checkpoint holds.
        self._set(state.global_step > step, args, step)

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        step = self._last_step_before(state)
        self._set(state.global_step >= step, args, step)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if best := best_checkpoint(args, state):
            step = self._last_step_before(state)
            self._set(int(best.name.rpartition("-")[2]) > step, args, step)

    def _set(self, switched: bool, args: Any, step: int) -> None:
        if switched == self._switched:
            return
        self._switched = switched
        # New rounding seeds must not depend on, or move, the generator that dropout and the sampler use.
        generator = RNGStatesTracker()
        generator.add("switch", args.seed + step)
        with generator.rng_state("switch"):
            for layer, first in self._layers:
                layer.switch(self._recipe if switched else first)
        detach_state(self._model)
        if switched:
            logger().info(f"From step {step + 1}, {len(self._layers)} layers run {describe(self._recipe)}.")
