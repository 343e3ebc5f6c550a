"""Merges a model's generation config with its starting model's, since the libraries save only part of it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

FILE = "generation_config.json"
# The libraries save only what differs from their defaults.
_DEFAULTS = {"temperature": 1.0, "top_k": 50, "top_p": 1.0, "repetition_penalty": 1.0, "num_beams": 1}
_VERSIONS = ("paddlenlp_version", "paddleformers_version", "paddlefleet_version")


def merged(
    start: Mapping[str, Any], newer: Mapping[str, Any], config: Mapping[str, Any], from_paddle: bool = False
) -> dict[str, Any]:
    """`newer` over the starting model's settings. `config` is the model's config.

    `from_paddle` says that one of Paddle's libraries made `newer`, where the files may not show it.
    """
    from_paddle = from_paddle or any(key in newer or key in config for key in _VERSIONS)
    if not newer.get("_from_model_config"):
        reset = {}
        if from_paddle and newer:
            reset = {key: value for key, value in _DEFAULTS.items() if key in start}
        return {**start, **reset, **newer}
    if not (start or from_paddle):
        return dict(newer)
    # The library never read the starting model's file, and derived `newer` from the model's config.
    result = dict(start)
    for key, value in newer.items():
        is_derived = value == config.get(key) or (isinstance(start.get(key), list) and value in start[key])
        is_for_training = key == "use_cache"
        if not (is_for_training or (is_derived and key in start) or (key == "_from_model_config" and start)):
            result[key] = value
    return result
