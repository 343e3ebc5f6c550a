"""Finds the class that a stock linear layer takes when it is converted in place.

`integrations/convert.py` converts whole models, and passes the training libraries' classes down to here.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import paddle
from paddle.distributed.fleet import meta_parallel
from paddle.distributed.fleet.utils import sequence_parallel_utils
from paddle.nn import Layer

from paddle_fp4.config import libraries
from paddle_fp4.core.protocols import FLOAT_DTYPES
from paddle_fp4.core.tensor import dtype_name
from paddle_fp4.nn import layers
from paddle_fp4.nn.base import QuantizedLinear

_PADDLE_COUNTERPARTS: dict[type, type[QuantizedLinear]] = {
    paddle.nn.Linear: layers.Linear,
    paddle.incubate.nn.FusedLinear: layers.FusedLinear,
    meta_parallel.ColumnParallelLinear: layers.ColumnParallelLinear,
    meta_parallel.RowParallelLinear: layers.RowParallelLinear,
    sequence_parallel_utils.ColumnSequenceParallelLinear: layers.ColumnSequenceParallelLinear,
    sequence_parallel_utils.RowSequenceParallelLinear: layers.RowSequenceParallelLinear,
}


def quantized_class(
    layer: Layer, library_counterparts: Mapping[str, type[QuantizedLinear]]
) -> type[QuantizedLinear] | str | None:
    """Return the class that a layer becomes, the reason why it can't be converted, or None for no linear.

    `library_counterparts` has our class for each of the libraries' own linears, by its dotted name.
    """
    cls = type(layer)
    if issubclass(cls, QuantizedLinear):
        return cls
    for base in cls.__mro__:
        ours = library_counterparts.get(libraries.dotted_name(base)) or _PADDLE_COUNTERPARTS.get(base)
        if ours is not None:
            break
    else:
        looks_linear = "Linear" in cls.__name__ and layer.parameters(include_sublayers=False)
        return "is not a class that can be converted" if looks_linear else None
    if not libraries.keeps_forward(cls, base) or "forward" in vars(layer):
        return "has its own forward, which would be lost"
    for name in ours.weight_names:
        weight = getattr(layer, name, None)
        if weight is None or dtype_name(weight.dtype) not in FLOAT_DTYPES:
            return f"has no {name} in {', '.join(FLOAT_DTYPES)}"
    if reason := ours.why_not(layer):
        return reason
    return ours if issubclass(ours, cls) else _subclass_of_both(ours, cls)  # type: ignore[arg-type]


@functools.cache
def _subclass_of_both(ours: type, theirs: type) -> type[QuantizedLinear]:
    """Return a class with our `forward` and the other methods of a library's or a user's class."""

    # Pickle would look this class up by its name, and find theirs.
    def reduce(layer: Layer, protocol: int) -> tuple[Any, ...]:
        return _new_joined, (ours, theirs), layer.__getstate__()

    return type(theirs.__name__, (ours, theirs), {"__module__": theirs.__module__, "__reduce_ex__": reduce})


def _new_joined(ours: type, theirs: type) -> QuantizedLinear:
    """Make an empty layer for pickle to fill. Stored pickles hold this function's module and name."""
    return object.__new__(_subclass_of_both(ours, theirs))
