"""Measures the loss under each recipe, traces the first one's to the layers, and tries what it suggests."""

from __future__ import annotations

import logging
import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import paddle

from paddle_fp4.cli import inputs
from paddle_fp4.cli.tasks import advice, corpus, loaders, sensitivity
from paddle_fp4.cli.worker import Worker
from paddle_fp4.config.errors import ConfigError
from paddle_fp4.config.settings import Settings
from paddle_fp4.core.recipe import PRESETS, Recipe
from paddle_fp4.core.selection import Selection
from paddle_fp4.nn.convert import convert_under
from paddle_fp4.nn.divergence import mean_divergence

_DEFAULT_TOKENS = 512
_OFF = PRESETS["off"]


class _Subject:
    """The model, whose linears can take any recipe."""

    def __init__(self, model: Any) -> None:
        self.model = model
        for parameter in model.parameters():
            parameter.stop_gradient = True
        # Unfused, each linear runs its own hooks.
        names = convert_under(Settings(fuse=False), model, Selection(_OFF)).converted
        by_name = dict(model.named_sublayers())
        self.layers = {name: by_name[name] for name in names}
        model.eval()

    def recipes(self, flags: Mapping[str, Any]) -> tuple[dict[str, Recipe], list[str]]:
        """Each layer's recipe under these flags, and warnings of patterns that do nothing."""
        selection = Selection(inputs.recipe_of(flags)).with_settings(Settings.parse(flags))
        choices = selection.choose(self.layers)
        return {name: choice.recipe or _OFF for name, choice in choices.items()}, selection.warnings(choices)

    @paddle.no_grad()
    def predict(self, window: np.ndarray, recipes: Mapping[str, Recipe]) -> tuple[paddle.Tensor, float]:
        for name, layer in self.layers.items():
            layer.switch(recipes.get(name, _OFF))
        return sensitivity.predict(self.model, window)


def run(request: dict[str, Any], worker: Worker) -> dict[str, Any]:
    worker.progress("loading the model")
    models = loaders.of(request["library"])
    window, unseen = _read_windows(request, models)
    reference = (
        _reference_logits(request["reference"], window, worker.scratch) if request["reference"] else None
    )
    subject = _Subject(models.load_whole(request["model"], request["base"], window.shape[1], worker.scratch))
    variants = {}
    for label, flags in request["variants"].items():
        variants[label], idle = subject.recipes(flags)
        for warning in idle:
            logging.getLogger("paddle_fp4").warning(warning)
    exact, baseline, snrs, harms = sensitivity.trace(
        subject.model, subject.layers, window, variants, worker.progress
    )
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
                "keys": advice.config_keys(keys),
                "flops_share": ledger.shares([n for n in suggested if suggested[n] == _OFF])["flops_share"],
                "tokens": trial.shape[1],
                "unseen": unseen is not None,
                "losses": {key: subject.predict(trial, recipes)[1] for key, recipes in tried.items()},
            }
    return result


@paddle.no_grad()
def _reference_logits(reference: dict[str, Any], window: np.ndarray, scratch: Path) -> paddle.Tensor:
    models = loaders.of(reference["library"])
    model = models.load_whole(reference["model"], reference["base"], window.shape[1], scratch / "reference")
    model.eval()
    return sensitivity.predict(model, window)[0]


def _divergence(logits: paddle.Tensor, reference: paddle.Tensor) -> float:
    if logits.shape != reference.shape:
        raise ConfigError(
            f"the reference has a vocabulary of {reference.shape[1]}, and the model of {logits.shape[1]}. "
            "They need the same tokenizer."
        )
    # Rounding can take it below 0.
    return max(mean_divergence(logits, paddle.arange(len(logits)), reference.gather).item(), 0.0)


def _read_windows(request: dict[str, Any], models: Any) -> tuple[np.ndarray, np.ndarray | None]:
    """The text's start, and as many tokens after it if there are enough."""
    folder = request["base"] or request["model"]
    wanted = request["tokens"] or min(_DEFAULT_TOKENS, models.longest_sequence(folder))
    text = corpus.tokenize(inputs.read_passages(request["data"]), models.load_encoder(folder), 2 * wanted)
    first, second = text.window(0, wanted), text.window(wanted, 2 * wanted)
    targets, unseen = (np.count_nonzero(window[1, 1:] != corpus.IGNORED) for window in (first, second))
    if not targets:
        raise ConfigError(
            f"nothing to predict in {first.shape[1]} token(s). Give more text, or raise --tokens."
        )
    return first, second if 4 * unseen >= targets else None
