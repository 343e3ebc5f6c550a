"""Estimates what each linear's rounding adds to the loss, from one forward and one backward pass.

An error `e` in a layer's output adds about `e' F e / 2`, with F the Fisher information. If `g` is the
gradient of the loss on tokens drawn from the model's own predictions, `(g . e)^2` estimates `e' F e`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.nn.functional import cross_entropy, softmax

from paddle_fp4.cli.tasks.corpus import IGNORED
from paddle_fp4.core.recipe import Recipe
from paddle_fp4.nn.quality import snr_db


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
