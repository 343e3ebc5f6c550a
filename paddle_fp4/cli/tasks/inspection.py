"""The work of `inspect`: each recipe's loss, each layer's part in the first one's, and a suggestion.

A layer's part is estimated from one forward and one backward pass. An error `e` in its output adds about
`e' F e / 2` to the loss, where F is the Fisher information. If `g` is the gradient of the loss on tokens
sampled from the model's own predictions, `(g . e)^2` estimates `e' F e`.
"""

from __future__ import annotations

import functools
import logging
import statistics
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor
from paddle.nn.functional import cross_entropy, softmax

from paddle_fp4.cli.tasks import Worker, advice
from paddle_fp4.cli.tasks.corpus import IGNORED, Window
from paddle_fp4.cli.tasks.inference import InferenceModel
from paddle_fp4.config.errors import ConfigError
from paddle_fp4.core import selection
from paddle_fp4.core.recipe import PRESETS, Recipe
from paddle_fp4.core.settings import Settings
from paddle_fp4.integrations.convert import convert_under
from paddle_fp4.integrations.reader import tokenizer
from paddle_fp4.nn.divergence import mean_divergence
from paddle_fp4.nn.quality import snr_db

_DEFAULT_TOKENS = 512
_OFF = PRESETS["off"]


class Prediction(NamedTuple):
    logits: Tensor  # of the target tokens only
    loss: float


class _Sensitivity(NamedTuple):
    unquantized: Prediction
    snrs: dict[str, dict[str, float]]  # by layer, then by variant
    added_losses: dict[str, float]  # by layer, under the first variant


class _SwitchableModel:
    """A converted model whose linears can be switched to any recipe."""

    def __init__(self, model: Any) -> None:
        self.model = model
        for parameter in model.parameters():
            parameter.stop_gradient = True
        # Not fused, so that each linear runs its own hooks.
        names = convert_under(Settings(recipe=_OFF, fuse=False), model).converted
        by_name = dict(model.named_sublayers())
        self.layers = {name: by_name[name] for name in names}
        model.eval()

    def recipes(self, fp4_keys: Mapping[str, Any]) -> tuple[dict[str, Recipe], list[str]]:
        """Each layer's recipe under these keys, and warnings about patterns that match no layer."""
        settings = Settings.parse(fp4_keys)
        choices = selection.choose(settings, self.layers)
        recipes = {name: choice.recipe or _OFF for name, choice in choices.items()}
        return recipes, selection.warnings_about(settings, choices)

    @paddle.no_grad()
    def predict(self, window: Window, recipes: Mapping[str, Recipe]) -> Prediction:
        for name, layer in self.layers.items():
            layer.switch(recipes.get(name, _OFF))
        return predict(self.model, window)


def run(request: dict[str, Any], worker: Worker) -> dict[str, Any]:
    worker.progress("loading the model")
    source = InferenceModel(request)
    if source.served and request["asks_for_recipes"]:
        raise ConfigError(
            f"{source.folder} is an export, whose layers have their formats already. Leave out --recipes and "
            "--plot, or inspect the model that it was made from."
        )
    window, unseen = _read_windows(request, source)
    reference = None
    if request["reference"]:
        reference = _reference_logits(InferenceModel(request["reference"]), source, window)
    if source.served:
        return _as_served(source, window, reference)

    model = _SwitchableModel(source.build(len(window.tokens)))
    variants = {}
    for label, fp4_keys in request["variants"].items():
        variants[label], warnings = model.recipes(fp4_keys)
        for warning in warnings:
            logging.getLogger("paddle_fp4").warning(warning)
    sensitivity = _measure_sensitivity(model.model, model.layers, window, variants, worker.progress)
    unquantized, snrs = sensitivity.unquantized, sensitivity.snrs
    if reference is None:
        reference = unquantized.logits

    rows = {"off": {"loss": unquantized.loss, "kl": _divergence(unquantized.logits, reference)}}
    for label, recipes in variants.items():
        prediction = model.predict(window, recipes)
        rows[label] = {"loss": prediction.loss, "kl": _divergence(prediction.logits, reference)}
        if values := [snrs[name][label] for name, recipe in recipes.items() if recipe != _OFF]:
            rows[label] |= {"median_snr_db": statistics.median(values), "worst_snr_db": min(values)}
        worker.progress("loss under recipe", len(rows) - 1, len(variants), label)
    layers: list[dict[str, Any]] = [{"name": name, "snr_db": snrs[name]} for name in model.layers]
    result: dict[str, Any] = {"tokens": len(window.tokens), "recipes": rows, "layers": layers}
    if not sum(sensitivity.added_losses.values()) > 0:
        return result

    sizes = {name: int(np.prod(layer.weight.shape)) for name, layer in model.layers.items()}
    attribution = advice.LossAttribution(sensitivity.added_losses, sizes)
    for layer in layers:
        layer |= attribution.shares([layer["name"]])
    result["kinds"] = attribution.ranked(attribution.kinds)
    result["blocks"] = attribution.ranked(attribution.blocks)
    first = next(iter(variants))
    if rows[first]["loss"] > unquantized.loss:
        worker.progress("trying the suggestion")
        trial = window if unseen is None else unseen
        suggestion = _try_suggestion(model, attribution, request["variants"][first], request["budget"], trial)
        if suggestion:
            result["suggestion"] = suggestion | {"unseen": unseen is not None}
    return result


def _try_suggestion(
    model: _SwitchableModel,
    attribution: advice.LossAttribution,
    fp4_keys: dict[str, Any],
    budget: float,
    window: Window,
) -> dict[str, Any] | None:
    """Add layers to skip to `fp4_keys`, and measure the loss with and without them. None if none fits."""
    recipes, _ = model.recipes(fp4_keys)
    new_keys = fp4_keys | attribution.suggest(_skipped(recipes), budget, Settings.parse(fp4_keys))
    suggested, _ = model.recipes(new_keys)
    if suggested == recipes:
        return None
    trials = {"off": {}, "recipe": recipes, "suggestion": suggested}
    return {
        "keys": new_keys,
        "flops_share": attribution.shares(_skipped(suggested))["flops_share"],
        "tokens": len(window.tokens),
        "losses": {name: model.predict(window, trial).loss for name, trial in trials.items()},
    }


def _skipped(recipes: Mapping[str, Recipe]) -> set[str]:
    return {name for name, recipe in recipes.items() if recipe == _OFF}


@paddle.no_grad()
def _as_served(source: InferenceModel, window: Window, reference: paddle.Tensor | None) -> dict[str, Any]:
    assert source.served is not None
    logits, loss = predict(source.build(len(window.tokens)), window)
    row = {"loss": loss, "kl": 0.0 if reference is None else _divergence(logits, reference)}
    served = {
        "quantized_inputs": len(source.served.input_scales),
        "adapted_layers": len(source.served.adapter),
    }
    return {"tokens": len(window.tokens), "recipes": {"off": row}, "layers": [], "served": served}


@paddle.no_grad()
def _reference_logits(reference: InferenceModel, source: InferenceModel, window: Window) -> paddle.Tensor:
    reference_size, model_size = reference.config.vocab_size, source.config.vocab_size
    if reference_size != model_size:
        raise ConfigError(
            f"the reference has a vocabulary of {reference_size}, and the model of {model_size}. "
            "They need the same tokenizer."
        )
    if reference_tokenizer := reference.find_tokenizer():
        tokenizer.check_same(source.tokenizer, reference_tokenizer, "the reference")
    return predict(reference.build(len(window.tokens)), window).logits


def _divergence(logits: paddle.Tensor, reference: paddle.Tensor) -> float:
    # Rounding can take it below 0.
    return max(mean_divergence(logits, paddle.arange(len(logits)), reference.gather).item(), 0.0)


def _read_windows(request: dict[str, Any], source: InferenceModel) -> tuple[Window, Window | None]:
    """The text's start, and the tokens after it if they have at least a quarter as many targets."""
    wanted = request["tokens"] or min(_DEFAULT_TOKENS, source.config.max_position_embeddings)
    text = source.read_text(request["data"], 2 * wanted)
    first, second = text.prompt(0, wanted), text.prompt(text.text_length(wanted), wanted)
    targets = len(_predicting_positions(first))
    if not targets:
        raise ConfigError(
            f"nothing to predict in {len(first.tokens)} token(s). Give more text, or raise --tokens."
        )
    return first, second if 4 * len(_predicting_positions(second)) >= targets else None


def _predicting_positions(window: Window) -> np.ndarray:
    """The positions whose next token is a target."""
    return np.flatnonzero(window.labels[1:] != IGNORED)


def predict(model: Any, window: Window) -> Prediction:
    positions = _predicting_positions(window)
    all_logits = model(paddle.to_tensor(window.tokens[None]), return_dict=True).logits[0]
    logits = all_logits.gather(paddle.to_tensor(positions))
    labels = paddle.to_tensor(window.labels[positions + 1])
    return Prediction(logits, cross_entropy(logits.detach(), labels).item())


def _measure_sensitivity(
    model: Any,
    layers: Mapping[str, Any],
    window: Window,
    variants: Mapping[str, Mapping[str, Recipe]],
    progress: Callable[[str, int, int], None],
) -> _Sensitivity:
    """Run the model unquantized, and at each layer measure the error that each variant would make."""
    snrs: dict[str, dict[str, float]] = {}
    added_losses: dict[str, float] = {}

    def on_gradient(name: str, error: Tensor, gradient: Tensor) -> None:
        by_token = (gradient.astype("float64") * error.astype("float64")).sum(-1)
        added_losses[name] = by_token.square().sum().item() / 2
        progress("effect of layer", len(added_losses), len(layers))

    def measure(name: str, layer: Any, arguments: tuple[Tensor, ...], output: Tensor) -> Tensor:
        if output.stop_gradient:
            output.stop_gradient = False
            output = output.clone()  # The model may change it in place, which a leaf does not allow.
        x = arguments[0].detach()
        snrs[name] = {}
        exact = layer.project(x) if hasattr(layer, "lora_A") else output.detach()
        bias = 0.0 if layer.bias is None else layer.bias
        for label, recipes in variants.items():
            layer.switch(recipes[name])
            rounded = layer.project(x)
            if not snrs[name]:  # the first variant
                output.register_hook(functools.partial(on_gradient, name, rounded - exact))
            snrs[name][label] = snr_db(exact - bias, rounded - bias)
        layer.switch(_OFF)
        progress("SNR of layer", len(snrs), len(layers))
        return output

    hooks = [layer.register_forward_post_hook(functools.partial(measure, n)) for n, layer in layers.items()]
    logits, loss = predict(model, window)
    for hook in hooks:
        hook.remove()
    if variants and np.isfinite(loss):
        paddle.seed(0)
        cross_entropy(logits, paddle.multinomial(softmax(logits.detach())), reduction="sum").backward()
    return _Sensitivity(Prediction(logits.detach(), loss), snrs, added_losses)
