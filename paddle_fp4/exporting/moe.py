"""Puts a block's routed experts in the form that transformers reads right.

transformers 5.27 ignores the global scale of an nvfp4 expert, so that scale must be 1. Block scales alone
can't hold weights as small as real ones. So the weights are made larger, and their inputs smaller, by powers
of two, which changes no result:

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
    """By which a layer's input and output differ from the trained model's."""

    input: float = 1.0
    output: float = 1.0

    @property
    def weight(self) -> float:
        return self.output / self.input


def is_routed(layer: str) -> bool:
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


def find_fold(weights: Mapping[str, ExportedWeight], has_input_scales: bool) -> dict[str, Rescaling] | None:
    """The factors under which a block's nvfp4 experts are exact with a global scale of 1, if there are any.

    `weights` has all of the block's experts. The result has its norm and its router too.
    """
    # A server has one input scale for all of a block's down projections, so then they need one c.
    groups: dict[str, list[str]] = defaultdict(list)
    for name in filter(is_routed, weights):
        groups["all" if has_input_scales else name.rpartition(".")[0]].append(name)

    def room(names: Iterable[str], kind: str) -> range:
        return _common(_exponents(weights[name]) for name in names if kind_of(name) == kind)

    rooms = [(names, room(names, "up_proj"), room(names, "down_proj")) for names in groups.values()]
    if not all(up and down for _, up, down in rooms):
        return None
    sums = [range(up[0] + down[0], up[-1] + down[-1] + 1) for _, up, down in rooms]
    for_a = _common([room(filter(is_routed, weights), "gate_proj"), *sums])
    if not for_a:
        return None
    a = min(for_a, key=abs)

    mlp = next(filter(is_routed, weights)).partition(".experts.")[0]
    block = mlp.rpartition(".")[0]
    factors = {name: Rescaling(input=2.0**-a) for name in weights if kind_of(name) != "down_proj"}
    factors[f"{block}.{ROUTER}"] = Rescaling(input=2.0**-a)
    factors[f"{block}.post_attention_layernorm"] = Rescaling(output=2.0**-a)
    for names, up, down in rooms:
        c = min((c for c in down if a - c in up), key=abs)
        factors |= {name: Rescaling(2.0**-a, 2.0**-c) for name in names if kind_of(name) == "up_proj"}
        factors |= {name: Rescaling(input=2.0**-c) for name in names if kind_of(name) == "down_proj"}
    return factors


def _common(ranges: Iterable[range]) -> range:
    start, stop = -_LARGEST_EXPONENT, _LARGEST_EXPONENT + 1
    for each in ranges:
        start, stop = max(start, each.start), min(stop, each.stop)
    return range(start, stop)


def _exponents(weight: ExportedWeight) -> range:
    """Each n for which weight * 2^n needs no global scale."""
    if not isinstance(weight, QuantizedWeight) or weight.format != "nvfp4" or not weight.blocks.any():
        return _common([])
    exponent = math.log2(weight.scales[0, 0])
    if not exponent.is_integer():
        return range(0)
    shifts = weight.exact_shifts()
    return range(shifts.start - int(exponent), shifts.stop - int(exponent))
