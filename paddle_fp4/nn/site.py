"""The names that pickled layers of releases before 0.4 refer to."""

from __future__ import annotations

from typing import Any

from paddle_fp4.config.options import DEFAULT_TIMEOUT
from paddle_fp4.core.layer import LayerConfig, Layout
from paddle_fp4.core.recipe import Recipe
from paddle_fp4.ops.state import ScalingState as ScalingState


def _site(
    recipe: Recipe,
    layout: Layout,
    group: Any,
    backend: str,
    prefer_mc2: bool,
    regather: bool,
    timeout: float | None = None,
) -> LayerConfig:
    return LayerConfig(
        recipe,
        layout,
        group,
        backend=backend,
        prefer_mc2=prefer_mc2,
        timeout=timeout or DEFAULT_TIMEOUT,
        regather=regather,
    ).shared()
