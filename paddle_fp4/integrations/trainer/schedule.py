"""Changes a Trainer's recipe at a given step."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from paddle_fp4.config.errors import ConfigError
from paddle_fp4.core.recipe import describe
from paddle_fp4.core.settings import Settings
from paddle_fp4.core.writing import write_json
from paddle_fp4.integrations.trainer.checkpoint import (
    SWITCH_FILE,
    best_checkpoint,
    detach_state,
    resumed_checkpoint,
)
from paddle_fp4.integrations.trainer.library import Callback, logger, warn
from paddle_fp4.integrations.trainer.record import RECORD_FILES
from paddle_fp4.integrations.trainer.saving import checkpoint_folders
from paddle_fp4.nn.names import layers_by_name
from paddle_fp4.nn.report import Report
from paddle_fp4.paddle_api.fleet import private_generator


class RecipeSwitch(Callback):
    """Sets the layers' recipe from the Trainer's step.

    Checkpoints record the step of the switch, so that one given as a share stays when the run is extended.
    """

    def __init__(self, model: Any, report: Report, settings: Settings) -> None:
        if settings.freeze:
            raise ConfigError(
                "fp4_switch_step does not go with fp4_freeze: a packed weight can't change its recipe. "
                "Leave one of them out."
            )
        assert settings.switch_step is not None and settings.switch_recipe is not None
        self._model, self._given, self._recipe = model, settings.switch_step, settings.switch_recipe
        # An override holds for the whole run, unless the run stops quantizing.
        first_recipes = {
            entry.name: entry.recipe
            for entry in report.entries
            if entry.converted and (entry.override is None or self._recipe.name == "off")
        }
        layers = layers_by_name(model)
        self._layers = [(layers[name], recipe) for name, recipe in first_recipes.items()]
        self._switched = False
        self._step = 0  # the last step under the first recipe

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._step = self._find_step(state, resumed_checkpoint(args, state))
        if self._step >= state.max_steps:
            warn(f"fp4_switch_step={self._given} has no effect: the run ends at step {state.max_steps}.")
        # Take the recipe of the last step that ran, whose state the checkpoint holds.
        self._set_switched(state.global_step > self._step, args)

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._set_switched(state.global_step >= self._step, args)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if args.should_save:
            for folder in checkpoint_folders(args, state):
                write_json(folder / SWITCH_FILE, {"given": self._given, "step": self._step})

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if best := best_checkpoint(args, state):
            self._set_switched(int(best.name.rpartition("-")[2]) > self._step, args)

    def _step_of(self, max_steps: int) -> int:
        return self._given if isinstance(self._given, int) else round(self._given * max_steps)

    def _find_step(self, state: Any, checkpoint: Path | None) -> int:
        """Return the step of the switch: a resumed run keeps its own, unless it is given another."""
        step = self._step_of(state.max_steps)
        saved = None if checkpoint is None else self._switch_in(checkpoint)
        if saved is None:
            return step
        saved_step: int = saved["step"]
        if saved["given"] != self._given:
            if saved_step < state.global_step < step:
                warn(
                    f"fp4_switch_step was {saved['given']} and is now {self._given}, "
                    f"so the run goes back to its first recipe until step {step}."
                )
            return step
        if saved_step == step:
            return step
        if saved_step >= max(state.global_step, state.max_steps):  # The shorter run would never switch.
            return int(max(step, state.global_step))
        logger().info(
            f"The switch of recipe stays after step {saved_step}, as in {checkpoint}. "
            "To move it, give fp4_switch_step as a step."
        )
        return saved_step

    def _switch_in(self, checkpoint: Path) -> Any:
        """Return the switch of the checkpoint's run, as `on_save` writes it, or None if it had none."""
        if (checkpoint / SWITCH_FILE).is_file():
            return _read_json(checkpoint / SWITCH_FILE)
        # An older checkpoint has no such file. Its layers' recipes show whether the switch had come.
        records = [_read_json(path) for path in checkpoint.glob(RECORD_FILES)]
        has_switched = any(
            recipe == describe(self._recipe) and name not in record.get("overridden", ())
            for record in records
            for name, recipe in record["layers"].items()
        )
        if not has_switched or not (checkpoint / "trainer_state.json").is_file():
            return None
        run = _read_json(checkpoint / "trainer_state.json")
        step = self._step_of(run["max_steps"])
        return {"given": self._given, "step": step} if step < run["global_step"] else None

    def _set_switched(self, switched: bool, args: Any) -> None:
        if switched == self._switched:
            return
        self._switched = switched
        # New rounding seeds must not depend on, or move, the generator that dropout and the sampler use.
        with private_generator(args.seed + self._step):
            for layer, first in self._layers:
                layer.switch(self._recipe if switched else first)
        detach_state(self._model)
        if switched:
            logger().info(
                f"From step {self._step + 1}, {len(self._layers)} layers run {describe(self._recipe)}."
            )


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ConfigError(f"{path} is damaged ({error}). Resume from another checkpoint.") from None
