"""Keeps a converted model quantized when a `LoRAModel` puts its own layers in place of the converted ones."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

from paddle_fp4.config.errors import ConfigError
from paddle_fp4.config.options import DEFAULT_TIMEOUT
from paddle_fp4.core.settings import Settings
from paddle_fp4.integrations import patches
from paddle_fp4.nn.base import QuantizedLinear
from paddle_fp4.nn.convert import conversion_target


@cache
def keep_converted() -> None:
    patches.patch_libraries(
        {"peft.lora.lora_model": lambda module: patches.wrap(module.LoRAModel, "__init__", _add_adapters)}
    )


def _add_adapters(stock: Callable[..., None], adapted: Any, model: Any, *args: Any, **named: Any) -> None:
    before = {name: layer for name, layer in model.named_sublayers() if isinstance(layer, QuantizedLinear)}
    stock(adapted, model, *args, **named)
    for name, layer in model.named_sublayers():
        if name in before and not isinstance(layer, QuantizedLinear):
            _convert_as(before[name], layer, name)


def _convert_as(old: QuantizedLinear, layer: Any, name: str) -> None:
    target, site = conversion_target(layer), old.site
    if not isinstance(target, type):
        raise ConfigError(
            f"LoRA has replaced the converted {name} with a {type(layer).__name__}, which can't be "
            "converted. Build the LoRAModel first, and then call convert, whose report says why."
        )
    settings = replace(
        Settings.from_env(),
        prefer_mc2=site.prefer_mc2,
        regather=site.regather,
        timeout=site.timeout or DEFAULT_TIMEOUT,
    )
    layer.__class__ = target
    layer.configure(old.recipe, old.backend, settings)
    layer.is_overridden = old.is_overridden
