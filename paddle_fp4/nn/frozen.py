"""Frozen layers that keep only their packed weight, and the versioned form in which it is saved."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import paddle

from paddle_fp4.core.recipe import Scheme
from paddle_fp4.core.tensor import QuantizedTensor
from paddle_fp4.core.tracing.pytree import FlatTree, TreeDef, flatten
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
# Weights of one format and shape share a treedef, and so their programs.
_treedefs: dict[tuple[object, ...], TreeDef] = {}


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
        _, _, shape, _ = self._description
        return shape

    def tensor(self, expert: int | None = None) -> QuantizedTensor:
        """Return the packed weight or, of a stack, one expert's."""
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

    def flat_tree(self) -> FlatTree:
        """Return `tensor()` as `passes.forward` takes it. A stack's treedef is that of one expert."""
        *_, dtype = self._description
        key = (*self._expected, dtype)
        if key not in _treedefs:
            packed = self.tensor(expert=0 if len(self.shape) == 3 else None)
            _treedefs[key] = flatten(packed, packed.ops).treedef
        return FlatTree(_treedefs[key], tuple(self._arrays().values()))

    def _check_header(self) -> None:
        # Paddle doesn't tell a layer when it is loaded, so the header is read at each use. It is on the host.
        found = self.header.tolist()
        version, *_ = found
        if version != FORMAT_VERSION:
            raise ValueError(
                f"The loaded packed weight has format version {version}, and this release reads version "
                f"{FORMAT_VERSION}. Upgrade paddle_fp4."
            )
        if found != self._expected:
            raise ValueError(
                f"The loaded packed weight has the header {found}, and this layer's is {self._expected}. "
                "Convert and freeze the model with the recipe that it was saved under, then load it."
            )


def _pack(weight: paddle.Tensor, scheme: Scheme) -> Any:
    if weight.ndim == 2:
        packed, _ = quantize_weight(ops_for(weight), scheme, weight, "float32")
        return packed
    experts = [_pack(of_expert(weight, expert), scheme) for expert in range(weight.shape[0])]
    buffers = {name: stack([packed.buffers[name] for packed in experts]) for name in experts[0].buffers}
    return replace(experts[0], shape=list(weight.shape), buffers=buffers)


def freeze(model: paddle.nn.Layer) -> list[str]:
    """Keep only the packed form of each weight that does not train, to save memory.

    It applies to each quantized linear whose weight has `stop_gradient`, and sets that `weight` to None.
    Outputs and input gradients don't change. Load ordinary weights before it, and packed ones after it.

    Args:
        model: A layer of this package, or a model that holds such layers.

    Returns:
        The names of the layers that are now frozen.

    Example:
        >>> model = paddle.nn.Sequential(fp4.Linear(64, 64), fp4.Linear(64, 8))
        >>> model[0].weight.stop_gradient = True
        >>> fp4.freeze(model)
        ['0']
    """
    names = []
    for name, layer in model.named_sublayers(include_self=True):
        if not isinstance(layer, QuantizedLinear):
            continue
        if layer.packed_weight is None:
            scheme = layer.recipe.scheme
            weights = {key: getattr(layer, key) for key in layer.weight_names}
            if not (scheme.weight and all(weight.stop_gradient for weight in weights.values())):
                continue
            # The first spec is the narrowest. Each forward applies the rest of the chain.
            first_spec = replace(scheme, weight=scheme.weight[:1])
            with exact_ops():
                packed = {key: _pack(layer.as_multiplied(w), first_spec) for key, w in weights.items()}
                layer.keep_packed({key: PackedWeight(weight) for key, weight in packed.items()})
        names.append(name)
    if not names:
        raise ValueError(
            "There is no layer to freeze. Convert the model with a recipe other than off, and set "
            "stop_gradient=True on the weights that should be packed."
        )
    return names
