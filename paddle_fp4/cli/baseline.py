"""Keeps the `off` rows of `compare` and `bench` unquantized under the keys that all rows share."""

from __future__ import annotations

from paddle_fp4.cli import display
from paddle_fp4.config.options import UNSET, Keys, merge_keys, with_environment

_SWITCH = ("fp4_switch_step", "fp4_switch_recipe")
# The keys that can round something under the recipe `off`, each with the values that do not.
_HARMLESS_VALUES: dict[str, tuple[object, ...]] = {
    "fp4_overrides": ({},),
    **dict.fromkeys(_SWITCH, ()),
    "fp4_wire": (16, "auto"),
    "fp4_mlp_fp8": (False,),
    "fp4_optimizer": (False,),
    "fp4_weight_gradient": ("off",),
}


def keys_of_row(label: str, own: Keys, shared: Keys) -> Keys:
    """Return a row's own keys over the shared ones. An `off` row rounds only what it asks for itself."""
    if own["fp4_recipe"] != "off":
        return merge_keys(shared, own)
    # A row that gives one half of a switch wants the other half.
    asked_for = {*own, *_SWITCH} if own.keys() & _SWITCH else set(own)
    given = with_environment(shared)
    left_out = [
        key
        for key, harmless in _HARMLESS_VALUES.items()
        if key not in asked_for and given.get(key, UNSET) not in (UNSET, *harmless)
    ]
    if left_out:
        display.note(f"the row {label} runs without {', '.join(left_out)}, so that it stays unquantized.")
    return merge_keys(shared, dict.fromkeys(left_out, UNSET), own)
