"""Whether a recipe can save time on an accelerator, judged by how many bits wide its GEMM is there."""

from __future__ import annotations

from collections.abc import Iterable

from paddle_fp4.core.operand import TensorCoreFormats, product_bits
from paddle_fp4.core.recipe import Recipe, describe


def fastest_recipe(device: TensorCoreFormats) -> str:
    """On FP8 tensor cores, all recipes run the same GEMMs, and `fp8` has the least work around them."""
    return "nvfp4" if device.fp4 else "fp8" if device.fp8 else "off"


def cost_notes(device: TensorCoreFormats | None, recipes: Iterable[Recipe]) -> tuple[str, ...]:
    """Warn of each recipe that quantizes and still multiplies in 16 bits. A `device` of None is a CPU."""
    if device is None:
        return ()
    return tuple(
        f"{describe(recipe)} costs time on this device, which multiplies it in 16 bits: it saves only memory "
        f"and traffic here. The fastest recipe here is {fastest_recipe(device)}."
        for recipe in dict.fromkeys(recipes)
        if (scheme := recipe.scheme).input
        and product_bits(device, scheme.input[-1].format, scheme.weight[-1].format) == 16
    )
