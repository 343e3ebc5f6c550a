"""The fixed scale with which a server quantizes each linear's input to NVFP4."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable
from functools import cached_property

from paddle_fp4.config.errors import ConfigError
from paddle_fp4.integrations.reader.architecture import kind_of

# As in `nvfp4_qat`: the amax gets a block scale of at most 256, so inputs 1.75 times as large still fit.
_SCALED_AMAX = 6 * 256
_LEAST_EXPONENT = -110


def _input_of(layer: str) -> tuple[str, bool]:
    """A key that is equal for layers that share an input scale: q, k and v, gate and up, or all experts."""
    parent = re.sub(r"^.*?layers\.|grouped_gemm_|(?<=experts)\.\d+", "", layer.rpartition(".")[0])
    return parent, kind_of(layer) in ("o_proj", "down_proj", "weight2")


class InputScales:
    def __init__(self, read: Callable[[], Iterable[tuple[str, float]]]) -> None:
        """`read` returns layers and their input amaxes. It may run the model, so it is called lazily."""
        self._read = read

    @cached_property
    def _amaxes(self) -> dict[tuple[str, bool], float]:
        largest: dict[tuple[str, bool], float] = {}
        for layer, amax in self._read():
            if not math.isfinite(amax):
                raise ConfigError(
                    f"an input of {layer} held NaN or Inf, and gives no scale. Calibrate with --data."
                )
            largest[_input_of(layer)] = max(amax, largest.get(_input_of(layer), 0.0))
        return largest

    def of(self, layer: str) -> float:
        """The layer's input scale: a power of two, by which the server multiplies its block scales."""
        if not (amax := self._amaxes.get(_input_of(layer))):
            raise ConfigError(
                f"the size of {layer}'s input is not recorded, and activations need it. Pass --data FILE to "
                "calibrate on a text, or train with the recipe nvfp4_qat."
            )
        return 2.0 ** max(math.ceil(math.log2(amax / _SCALED_AMAX)), _LEAST_EXPONENT)
