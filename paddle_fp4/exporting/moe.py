"""Puts the routed experts of a mixture of experts (MoE) in a form that transformers reads correctly.

transformers 5.27 ignores the global scale of an NVFP4 expert, so that scale must be 1. Block scales alone
can't represent weights as small as real ones. So the weights are made larger, and their inputs smaller, by
powers of two, which changes no result:

    norm / 2^a  ->  router * 2^a,  gate * 2^a,  up * 2^(a - c)  ->  down * 2^c
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from paddle_fp4.exporting.quantized_weight import ExportedWeight, QuantizedWeight
from paddle_fp4.integrations.reader.architecture import ROUTER, kind_of

_LARGEST_EXPONENT = 32  # of a or c. Activations then stay far inside bfloat16's range.


class Rescaling(NamedTuple):
    """The factors by which a layer's input and output differ from those in the trained model."""

    input: float = 1.0
    output: float = 1.0

    @property
    def weight(self) -> float:
        return self.output / self.input


def is_routed(layer: str) -> bool:
    """Whether the layer belongs to a routed expert, as opposed to a shared one or a dense MLP."""
    return ".experts." in layer


def stack_of(layer: str) -> str:
    """The tensor of transformers' model in which a routed expert's layer lies."""
    mlp = layer.partition(".experts.")[0]
    return f"{mlp}.experts.{'down_proj' if kind_of(layer) == 'down_proj' else 'gate_up_proj'}"


def stacked(weights: Mapping[str, np.ndarray]) -> np.ndarray:
    """One stack, [experts, out, in], from its layers in their order: each expert's gate, then its up."""
    experts = {name.rpartition(".")[0] for name in weights}
    rows = np.concatenate(list(weights.values()))
    return rows.reshape(len(experts), -1, rows.shape[1])


def find_rescalings(
    weights: Mapping[str, ExportedWeight], has_input_scales: bool
) -> dict[str, Rescaling] | None:
    """Rescalings under which a block's NVFP4 experts are exact with a global scale of 1, or None.

    `weights` has all of the block's experts. The result also covers the block's norm and router.
    """
    routed = list(filter(is_routed, weights))

    def exponents(names: Iterable[str], kind: str) -> range:
        return _intersection(_exact_exponents(weights[name]) for name in names if kind_of(name) == kind)

    # Each expert has its own c. But a server has one input scale for all down projections, and so one c.
    groups: dict[str, list[str]] = defaultdict(list)
    for name in routed:
        groups["all" if has_input_scales else name.rpartition(".")[0]].append(name)
    up = {key: exponents(names, "up_proj") for key, names in groups.items()}  # the choices for a - c
    down = {key: exponents(names, "down_proj") for key, names in groups.items()}  # and for c
    if not (all(up.values()) and all(down.values())):
        return None
    sums = [range(min(up[key]) + min(down[key]), max(up[key]) + max(down[key]) + 1) for key in groups]
    choices_for_a = _intersection([exponents(routed, "gate_proj"), *sums])
    if not choices_for_a:
        return None
    a = min(choices_for_a, key=abs)

    mlp = routed[0].partition(".experts.")[0]
    block = mlp.rpartition(".")[0]
    rescalings = {name: Rescaling(input=2.0**-a) for name in weights if kind_of(name) != "down_proj"}
    rescalings[f"{block}.{ROUTER}"] = Rescaling(input=2.0**-a)
    rescalings[f"{block}.post_attention_layernorm"] = Rescaling(output=2.0**-a)
    for key, names in groups.items():
        c = min((c for c in down[key] if a - c in up[key]), key=abs)
        for name in names:
            if kind_of(name) == "up_proj":
                rescalings[name] = Rescaling(input=2.0**-a, output=2.0**-c)
            elif kind_of(name) == "down_proj":
                rescalings[name] = Rescaling(input=2.0**-c)
    return rescalings


def _intersection(ranges: Iterable[range]) -> range:
    start, stop = -_LARGEST_EXPONENT, _LARGEST_EXPONENT + 1
    for each in ranges:
        start, stop = max(start, each.start), min(stop, each.stop)
    return range(start, stop)


def _exact_exponents(weight: ExportedWeight) -> range:
    """Each n for which weight * 2^n is exact with a global scale of 1."""
    if not isinstance(weight, QuantizedWeight) or weight.format != "nvfp4" or not weight.block_scales.any():
        return _intersection([])
    exponent = math.log2(weight.scales[0, 0])
    if not exponent.is_integer():
        return range(0)
    shifts = weight.exact_shifts()
    return range(shifts.start - int(exponent), shifts.stop - int(exponent))
