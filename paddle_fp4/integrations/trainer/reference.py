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
from paddle_fp4.integrations.trainer.library import Callback, logger
from paddle_fp4.nn.base import QuantizedLinear
from paddle_fp4.nn.names import usual_names, without_lora
from paddle_fp4.paddle_api import wrap
from paddle_fp4.paddle_api.fleet import private_generator
from paddle_fp4.paddle_api.pipeline import from_every_stage


def follow_policy(trainer: Any, settings: Settings) -> None:
    """Call it after a switch of recipe is set up."""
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
        self._reference: Layer | None = None  # the one that follows
        self._policy_layers: dict[str, QuantizedLinear] = {}
        self._recipes: dict[str, Recipe] = {}  # theirs, when last seen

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
            self._with_own_generator(self._take_recipes)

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
        policy_is_converted, reference_is_converted = map(any, zip(*counts, strict=True))
        if reference_is_converted and not getattr(reference, "fp4_follows_policy", False):
            if difference := _difference(policy, reference):
                logger().warning(
                    f"The reference model was converted before, and stays as it is. {difference}"
                )
        elif policy_is_converted or reference_is_converted:
            convert_like(self._settings, reference, policy)
            reference.fp4_follows_policy, self._reference = True, reference
            if difference := _difference(policy, reference):
                raise ConfigError(
                    f"The reference model has layers that can't be converted. {difference} "
                    "Build it as the policy is built, or name those layers in fp4_skip."
                )
            logger().info("The reference model is quantized as the policy is.")

    def _take_recipes(self) -> None:
        before, self._recipes = self._recipes, {name: x.recipe for name, x in self._policy_layers.items()}
        # A delayed scale depends on earlier batches, which the two models have not seen alike.
        for layer in self._policy_layers.values():
            layer.scale_inputs_by_current_amax()
        if self._reference is None:
            return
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
    names, layers = usual_names(model), model.named_sublayers(include_self=True)
    return {names[name]: layer for name, layer in layers if isinstance(layer, QuantizedLinear)}


def _difference(policy: Layer, reference: Layer) -> str:
    """A sentence on the layers whose recipes differ, if any do."""
    ours, theirs = (
        {name: layer.recipe for name, layer in _converted(model).items() if layer.recipe.name != "off"}
        for model in (policy, reference)
    )
    shared = set(usual_names(policy).values()) & set(usual_names(reference).values())
    differing = sorted(name for name in shared if ours.get(name) != theirs.get(name))
    if not differing:
        return ""
    return (
        f"{len(differing)} of its layers, such as {differing[0]}, run another recipe than the policy's, "
        "and the loss counts their rounding as a preference."
    )
