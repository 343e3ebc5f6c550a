"""Measures the loss under each recipe, traces the first one's to the layers, and tries what it suggests."""

from __future__ import annotations

import functools
import logging
import statistics
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.nn.functional import cross_entropy, softmax

from paddle_fp4.cli.tasks import Worker, advice, corpus
from paddle_fp4.cli.tasks.corpus import IGNORED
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


class _Subject:
    """The model, whose linears can take any recipe."""

    def __init__(self, model: Any) -> None:
        self.model = model
        for parameter in model.parameters():
            parameter.stop_gradient = True
        # Unfused, each linear runs its own hooks.
        names = convert_under(Settings(recipe=_OFF, fuse=False), model).converted
        by_name = dict(model.named_sublayers())
        self.layers = {name: by_name[name] for name in names}
        model.eval()

    def recipes(self, flags: Mapping[str, Any]) -> tuple[dict[str, Recipe], list[str]]:
        """Each layer's recipe under these flags, and warnings of patterns that do nothing."""
        settings = Settings.parse(flags)
        choices = selection.choose(settings, self.layers)
        return {name: choice.recipe or _OFF for name, choice in choices.items()}, selection.warnings_about(
            settings, choices
        )

    @paddle.no_grad()
    def predict(self, window: np.ndarray, recipes: Mapping[str, Recipe]) -> tuple[paddle.Tensor, float]:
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
    reference = (
        _reference_logits(InferenceModel(request["reference"]), source, window)
        if request["reference"]
        else None
    )
    if source.served:
        return _as_served(source, window, reference)
    subject = _Subject(source.build(window.shape[1]))
    variants = {}
    for label, flags in request["variants"].items():
        variants[label], idle = subject.recipes(flags)
        for warning in idle:
            logging.getLogger("paddle_fp4").warning(warning)
    exact, baseline, snrs, harms = trace(subject.model, subject.layers, window, variants, worker.progress)
    reference = exact if reference is None else reference
    rows: dict[str, dict[str, float]] = {"off": {"loss": baseline, "kl": _divergence(exact, reference)}}
    for label, recipes in variants.items():
        logits, loss = subject.predict(window, recipes)
        rows[label] = {"loss": loss, "kl": _divergence(logits, reference)}
        if values := [snrs[name][label] for name, recipe in recipes.items() if recipe != _OFF]:
            rows[label] |= {"median_snr_db": statistics.median(values), "worst_snr_db": min(values)}
        worker.progress("loss under recipe", len(rows) - 1, len(variants), label)
    layers: list[dict[str, Any]] = [{"name": name, "snr_db": snrs[name]} for name in subject.layers]
    result: dict[str, Any] = {"tokens": window.shape[1], "recipes": rows, "layers": layers}
    if not sum(harms.values()) > 0:
        return result

    first = next(iter(variants))
    sizes = {name: int(np.prod(layer.weight.shape)) for name, layer in subject.layers.items()}
    ledger = advice.Ledger(harms, sizes)
    for layer in layers:
        layer |= ledger.shares([layer["name"]])
    result |= {"kinds": ledger.ranked(ledger.kinds), "blocks": ledger.ranked(ledger.blocks)}
    if rows[first]["loss"] > baseline:
        worker.progress("trying the suggestion")
        spared = {name for name, recipe in variants[first].items() if recipe == _OFF}
        keys = request["variants"][first]
        keys = keys | ledger.suggest(spared, request["budget"], Settings.parse(keys))
        suggested, _ = subject.recipes(keys)
        if suggested != variants[first]:
            trial = window if unseen is None else unseen
            tried = {"off": {}, "recipe": variants[first], "suggestion": suggested}
            result["suggestion"] = {
                "keys": keys,
                "flops_share": ledger.shares([n for n in suggested if suggested[n] == _OFF])["flops_share"],
                "tokens": trial.shape[1],
                "unseen": unseen is not None,
                "losses": {key: subject.predict(trial, recipes)[1] for key, recipes in tried.items()},
            }
    return result


@paddle.no_grad()
def _as_served(source: InferenceModel, window: np.ndarray, reference: paddle.Tensor | None) -> dict[str, Any]:
    assert source.served is not None
    logits, loss = predict(source.build(window.shape[1]), window)
    row = {"loss": loss, "kl": 0.0 if reference is None else _divergence(logits, reference)}
    served = {
        "quantized_inputs": len(source.served.input_scales),
        "adapted_layers": len(source.served.adapter),
    }
    return {"tokens": window.shape[1], "recipes": {"off": row}, "layers": [], "served": served}


@paddle.no_grad()
def _reference_logits(reference: InferenceModel, source: InferenceModel, window: np.ndarray) -> paddle.Tensor:
    theirs, ours = reference.config.vocab_size, source.config.vocab_size
    if theirs != ours:
        raise ConfigError(
            f"the reference has a vocabulary of {theirs}, and the model of {ours}. "
            "They need the same tokenizer."
        )
    if reference_tokenizer := reference.find_tokenizer():
        tokenizer.check_same(source.tokenizer, reference_tokenizer, "the reference")
    return predict(reference.build(window.shape[1]), window)[0]


def _divergence(logits: paddle.Tensor, reference: paddle.Tensor) -> float:
    # Rounding can take it below 0.
    return max(mean_divergence(logits, paddle.arange(len(logits)), reference.gather).item(), 0.0)


def _read_windows(request: dict[str, Any], source: InferenceModel) -> tuple[np.ndarray, np.ndarray | None]:
    """The text's start, and as many tokens after it if there are enough."""
    wanted = request["tokens"] or min(_DEFAULT_TOKENS, source.config.max_position_embeddings)
    text = source.read_text(request["data"], 2 * wanted)
    first, second = text.prompt(0, wanted), text.prompt(text.room_in(wanted), wanted)
    targets, unseen = (np.count_nonzero(window[1, 1:] != corpus.IGNORED) for window in (first, second))
    if not targets:
        raise ConfigError(
            f"nothing to predict in {first.shape[1]} token(s). Give more text, or raise --tokens."
        )
    return first, second if 4 * unseen >= targets else None


def predict(model: Any, window: np.ndarray) -> tuple[Tensor, float]:
    """The logits of the tokens that are to be predicted, and their loss."""
    (places,) = np.nonzero(window[1, 1:] != IGNORED)
    logits = model(paddle.to_tensor(window[:1]), return_dict=True).logits[0].gather(paddle.to_tensor(places))
    return logits, cross_entropy(logits.detach(), paddle.to_tensor(window[1, places + 1])).item()


def trace(
    model: Any,
    layers: Mapping[str, Any],
    window: np.ndarray,
    variants: Mapping[str, Mapping[str, Recipe]],
    progress: Callable[[str, int, int], None],
) -> tuple[Tensor, float, dict[str, dict[str, float]], dict[str, float]]:
    """The unquantized logits and loss, each layer's SNR under each variant, and its harm under the first."""
    snrs: dict[str, dict[str, float]] = {}
    harms: dict[str, float] = {}

    def weigh(name: str, error: Tensor, gradient: Tensor) -> None:
        harms[name] = (gradient.astype("float64") * error.astype("float64")).sum(-1).square().sum().item() / 2
        progress("effect of layer", len(harms), len(layers))

    def measure(name: str, layer: Any, arguments: tuple[Tensor, ...], output: Tensor) -> Tensor:
        if output.stop_gradient:  # The copy is no leaf, so the model may change it in place.
            output.stop_gradient = False
            output = output.clone()
        x, snrs[name] = arguments[0].detach(), {}
        exact = layer.project(x) if hasattr(layer, "lora_A") else output.detach()
        bias = 0.0 if layer.bias is None else layer.bias
        for label, recipes in variants.items():
            layer.configure(recipes[name])
            rounded = layer.project(x)
            if not snrs[name]:
                output.register_hook(functools.partial(weigh, name, rounded - exact))
            snrs[name][label] = snr_db(exact - bias, rounded - bias)
        layer.configure("off")
        progress("SNR of layer", len(snrs), len(layers))
        return output

    hooks = [layer.register_forward_post_hook(functools.partial(measure, n)) for n, layer in layers.items()]
    logits, loss = predict(model, window)
    for hook in hooks:
        hook.remove()
    if variants and np.isfinite(loss):
        paddle.seed(0)
        cross_entropy(logits, paddle.multinomial(softmax(logits.detach())), reduction="sum").backward()
    return logits.detach(), loss, snrs, harms
