"""Quantizes DPO's and KTO's reference model as the policy is.

Their losses compare the two models' log-probabilities. Rounding that only one of them has would count as a
preference, which grows with an answer's length.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from paddle.nn import Layer

from paddle_fp4.config.errors import ConfigError
from paddle_fp4.core.recipe import Recipe
from paddle_fp4.core.settings import Settings
from paddle_fp4.integrations.convert import convert_like
from paddle_fp4.integrations.trainer.checkpoint import detach_state
from paddle_fp4.integrations.trainer.library import Callback, logger, warn
from paddle_fp4.nn.base import QuantizedLinear
from paddle_fp4.nn.names import layers_by_name, without_lora
from paddle_fp4.paddle_api import wrap
from paddle_fp4.paddle_api.fleet import private_generator
from paddle_fp4.paddle_api.pipeline import from_every_stage


def follow_policy(trainer: Any, settings: Settings) -> None:
    """Keep a reference model converted as the policy is. Call it after a switch of recipe is set up."""
    follower = _Follower(trainer, settings)
    trainer.add_callback(follower)
    for method in ("evaluate", "predict"):
        if hasattr(trainer, method):
            wrap(trainer, method, follower.follow_and_call)


class _Follower(Callback):
    """Waits for the first use: these Trainers get their reference after `Trainer.__init__`."""

    def __init__(self, trainer: Any, settings: Settings) -> None:
        self._trainer, self._settings = trainer, settings
        self._has_started = False
        self._reference: Layer | None = None  # None unless it is ours to keep converted
        self._policy_layers: dict[str, QuantizedLinear] = {}
        self._recipes: dict[str, Recipe] = {}  # the policy's, when they were last copied

    def follow_and_call(self, method: Callable[..., Any], *args: Any, **named: Any) -> Any:
        self._follow()
        return method(*args, **named)

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._has_started = False  # the script may have changed either model since
        self._follow()

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._follow()

    def _follow(self) -> None:
        if not self._has_started:
            self._has_started = True
            if _has_reference(self._trainer):
                self._with_own_generator(self._start)
        if any(layer.recipe != self._recipes.get(name) for name, layer in self._policy_layers.items()):
            self._with_own_generator(self._copy_recipes)

    def _with_own_generator(self, change: Callable[[], None]) -> None:
        """New rounding seeds must not move the generator that dropout and the sampler use."""
        with private_generator(self._trainer.args.seed):
            change()

    def _start(self) -> None:
        policy, reference = without_lora(self._trainer.model), self._trainer.ref_model
        self._policy_layers, self._recipes, self._reference = _converted(policy), {}, None
        if reference is None:  # Under LoRA it is the policy itself, with its adapter disabled.
            return
        reference = without_lora(reference)
        counts = from_every_stage(policy, (len(self._policy_layers), len(_converted(reference))))
        policy_is_converted = any(in_policy for in_policy, _ in counts)
        reference_is_converted = any(in_reference for _, in_reference in counts)
        if reference_is_converted and not getattr(reference, "fp4_follows_policy", False):
            if difference := _difference(policy, reference):
                warn(f"The reference model was converted before, and stays as it is. {difference}")
        elif policy_is_converted or reference_is_converted:
            convert_like(self._settings, reference, policy)
            reference.fp4_follows_policy, self._reference = True, reference
            if difference := _difference(policy, reference):
                raise ConfigError(
                    f"The reference model has layers that can't be converted. {difference} "
                    "Build it as the policy is built, or name those layers in fp4_skip."
                )
            logger().info("The reference model is quantized as the policy is.")

    def _copy_recipes(self) -> None:
        before = self._recipes
        self._recipes = {name: layer.recipe for name, layer in self._policy_layers.items()}
        # A delayed scale depends on earlier batches, which the two models have not seen alike.
        for layer in self._policy_layers.values():
            layer.scale_inputs_by_current_amax()
        if self._reference is None:
            return
        # For layers that only the reference has: what each recipe has become in the policy.
        switches = {old: self._recipes[name] for name, old in before.items() if old != self._recipes[name]}
        for name, layer in _converted(self._reference).items():
            layer.switch(self._recipes.get(name) or switches.get(layer.recipe, layer.recipe))
            layer.scale_inputs_by_current_amax()
        # So that `ref_model_update_steps` finds the same keys in both models.
        detach_state(self._reference)


def _has_reference(trainer: Any) -> bool:
    if not hasattr(trainer, "ref_model"):
        return False
    config = getattr(trainer, "dpo_config", None)
    return trainer.ref_model is not None or not getattr(config, "reference_free", False)


def _converted(model: Layer) -> dict[str, QuantizedLinear]:
    return {
        name: layer for name, layer in layers_by_name(model).items() if isinstance(layer, QuantizedLinear)
    }


def _quantizing_recipes(model: Layer) -> dict[str, Recipe]:
    return {name: layer.recipe for name, layer in _converted(model).items() if layer.recipe.name != "off"}


def _difference(policy: Layer, reference: Layer) -> str:
    """Return a sentence on the layers whose recipes differ, or "" if none do."""
    of_policy, of_reference = _quantizing_recipes(policy), _quantizing_recipes(reference)
    shared = layers_by_name(policy).keys() & layers_by_name(reference).keys()
    differing = sorted(name for name in shared if of_policy.get(name) != of_reference.get(name))
    if not differing:
        return ""
    return (
        f"{len(differing)} of its layers, such as {differing[0]}, run another recipe than the policy's, "
        "and the loss counts their rounding as a preference."
    )
