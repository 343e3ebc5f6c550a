"""Frozen layers that keep only their packed weight, and the versioned form in which it is saved."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import paddle

from paddle_fp4.core.recipe import Scheme
from paddle_fp4.core.tensor import QuantizedTensor
from paddle_fp4.core.tracing.pytree import Bundle, Form, bundle
from paddle_fp4.core.weight import quantize_weight
from paddle_fp4.nn.base import QuantizedLinear
from paddle_fp4.ops import ops_for
from paddle_fp4.ops.portable import reinterpret
from paddle_fp4.ops.portable.experts import of_expert, stack
from paddle_fp4.paddle_api.amp import exact_ops
from paddle_fp4.paddle_api.layers import ExactBuffers, buffers_of

FORMAT_VERSION = 1
# A header stores positions in these. Only ever append to them.
_FORMATS = ("e2m1", "e1m2", "e4m3", "e5m2", "mxfp4", "nvfp4")
_GRANULARITIES = ("tensor", "token", "channel", "block", "tile")
# Weights of one kind and shape share a form, and so their recorded passes.
_forms: dict[tuple[object, ...], Form] = {}


class PackedWeight(ExactBuffers):
    """Holds a weight's buffers under a header: version, format, granularity, transposed, and the shape.

    float32 scales are held as int32 bits, so that checkpoint code which casts floats leaves them whole.
    A stack of experts has a first axis of them in its shape and in each buffer.
    """

    on_host = ("header",)

    def __init__(self, packed: QuantizedTensor) -> None:
        super().__init__()
        kind = (
            _FORMATS.index(packed.format),
            _GRANULARITIES.index(packed.granularity),
            int(packed.transposed),
        )
        self._expected = [FORMAT_VERSION, *kind, *packed.shape]
        self._description = (packed.format, packed.granularity, list(packed.shape), packed.dtype)
        self._transposed, self._names = packed.transposed, tuple(packed.buffers)
        self.keep("header", paddle.to_tensor(self._expected, "int64", paddle.CPUPlace()))
        for name, buffer in packed.buffers.items():
            self.keep(name, reinterpret(buffer, "int32") if buffer.dtype == paddle.float32 else buffer)

    @property
    def shape(self) -> list[int]:
        return self._description[2]

    def tensor(self, expert: int | None = None) -> QuantizedTensor:
        """Of a stack, that expert's weight."""
        format, granularity, shape, dtype = self._description
        arrays = {name: x if expert is None else of_expert(x, expert) for name, x in self._arrays().items()}
        return QuantizedTensor(
            format, granularity, shape[-2:], dtype, arrays, ops_for(self.codes), self._transposed
        )

    def _arrays(self) -> dict[str, paddle.Tensor]:
        self._check_header()
        buffers = {name: buffers_of(self)[name] for name in self._names}
        return {
            name: reinterpret(b, "float32") if b.dtype == paddle.int32 else b for name, b in buffers.items()
        }

    def bundle(self) -> Bundle:
        """Return `tensor()` as a pass takes it."""
        kind = (*self._expected, self._description[-1])
        if kind not in _forms:
            packed = self.tensor(0 if len(self.shape) == 3 else None)
            _forms[kind] = bundle(packed, packed.ops)[0]
        return _forms[kind], tuple(self._arrays().values())

    def _check_header(self) -> None:
        # Paddle tells a layer nothing of a load, so the header is read at each use. On the host that is free.
        found = self.header.tolist()
        if found[0] != FORMAT_VERSION:
            raise ValueError(
                f"The loaded packed weight has format version {found[0]}, and this release reads version "
                f"{FORMAT_VERSION}. Upgrade paddle_fp4."
            )
        if found != self._expected:
            raise ValueError(
                f"The loaded packed weight has the header {found}, and this layer's is {self._expected}. "
                "Convert and freeze the model with the recipe that it was saved under, then load it."
            )


def _pack(weight: paddle.Tensor, scheme: Scheme) -> Any:
    if weight.ndim == 2:
        return quantize_weight(ops_for(weight), scheme, weight, "float32")[0]
    experts = [_pack(of_expert(weight, expert), scheme) for expert in range(weight.shape[0])]
    buffers = {name: stack([packed.buffers[name] for packed in experts]) for name in experts[0].buffers}
    return replace(experts[0], shape=list(weight.shape), buffers=buffers)


def freeze(model: paddle.nn.Layer) -> list[str]:
    """Pack the weight of each converted layer that has `stop_gradient`, and return the layers' names."""
    names = []
    for name, layer in model.named_sublayers(include_self=True):
        if not isinstance(layer, QuantizedLinear):
            continue
        if layer.packed_weight is None:
            scheme, masters = layer.recipe.scheme, {n: getattr(layer, n) for n in layer.weight_names}
            if not (scheme.weight and all(weight.stop_gradient for weight in masters.values())):
                continue
            with exact_ops():
                first = replace(scheme, weight=scheme.weight[:1])
                packed = {n: _pack(layer.as_multiplied(weight), first) for n, weight in masters.items()}
                layer.keep_packed({n: PackedWeight(weight) for n, weight in packed.items()})
        names.append(name)
    if not names:
        raise ValueError(
            "There is no layer to freeze. Convert the model with a recipe other than off, and set "
            "stop_gradient=True on the weights that should be packed."
        )
    return names
