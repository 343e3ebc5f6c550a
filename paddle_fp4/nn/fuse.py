"""Makes the libraries' attention and MLP layers run their converted linears together.

A parent keeps its class, parameters and hooks, and gets its own `forward`, which checks at each call that
fusing is still safe.
"""

from __future__ import annotations

import logging
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from operator import attrgetter
from typing import Any

from paddle import Tensor
from paddle.nn import Layer, Silu

from paddle_fp4.config import libraries
from paddle_fp4.config.libraries.rows import GatedMlp
from paddle_fp4.core.layer import COLUMN, COLUMN_SEQUENCE, PLAIN, ROW, ROW_SEQUENCE
from paddle_fp4.core.mlp import check_level
from paddle_fp4.nn.base import QuantizedLinear
from paddle_fp4.nn.fused_steps import run_mlp, run_on_one_input, why_not_plain
from paddle_fp4.nn.mlp import FusedMlp
from paddle_fp4.nn.names import usual_names
from paddle_fp4.nn.stacked import StackedMlps
from paddle_fp4.paddle_api.layers import post_hooks_of, sublayers_of

# The layout of an MLP's second linear, for that of its first.
_SECOND = {PLAIN: PLAIN, COLUMN: ROW, COLUMN_SEQUENCE: ROW_SEQUENCE}
# How the report recognizes a layer that no library's table lists: by its class's name or its own, and by a
# least number of linears. Attention with only two has one qkv_proj, and so no input to share.
_UNKNOWN = {
    "shared input": (re.compile("attention|attn", re.IGNORECASE), 3),
    "MLP": (re.compile("mlp|ffn|feed_?forward", re.IGNORECASE), 2),
}


@dataclass(frozen=True)
class Fusion:
    """How one attention or MLP layer runs, for the report."""

    name: str  # of the parent
    kind: str
    reason: str  # why its linears run one by one; empty if they are fused


class _Forward:
    """A parent's own `forward`. It calls the `forward` of the parent's class wherever it can't fuse."""

    kind: str
    save_fp8 = False  # earlier releases' pickles lack it

    def __init__(self, parent: Layer, checkpoint_lvl: int, save_fp8: bool) -> None:
        self.parent, self.checkpoint_lvl, self.save_fp8 = parent, checkpoint_lvl, save_fp8

    @property
    def __wrapped__(self) -> Any:
        """The `forward` of the parent's class. `recompute` reads the signature from this attribute."""
        return type(self.parent).forward.__get__(self.parent)

    def linears(self) -> dict[str, Any]:
        """Return the parent's linears, in the first arrangement that its library's table lists, or {}."""
        layers = sublayers_of(self.parent)
        _, row = _known(type(self.parent))
        for names in row.linears:
            if layers.keys() >= set(names):
                return {name: layers[name] for name in names}
        return {}

    def modification(self) -> str:
        """Return how the parent has been changed from its library's code, or "". That can happen any time."""
        cls = type(self.parent)
        library_class, _ = _known(cls)
        return "" if libraries.keeps_forward(cls, library_class) else "its forward has been replaced"

    def fusable(self) -> dict[str, Any]:
        """Return the linears if they can run together now, and else {}."""
        linears = self.linears()
        if not self.reason(linears):
            return linears
        if modification := self.modification():
            _report_modification(type(self.parent).__name__, modification)
        return {}

    def reason(self, linears: dict[str, Any]) -> str:
        """Return why these linears can't run together, or ""."""
        if not linears:
            return "its linears have been replaced"
        if reason := self.modification() or why_not_plain(linears):
            return reason
        return "their recipes differ" if len({layer.recipe for layer in linears.values()}) > 1 else ""

    @staticmethod
    def _reason_not_to_share(layers: Sequence[QuantizedLinear]) -> str:
        config = layers[0].fp4_config
        if any(layer.fp4_config is not config for layer in layers) or config.layout not in _SECOND:
            return "they are not parallel in the same way"
        if len(layers) > 1 and (config.backend == "mc2" or (config.backend == "auto" and config.prefer_mc2)):
            return "MC2 fuses a collective with one matmul only"
        return ""


class _SharedInput(_Forward):
    """Runs all the linears at the first one's call, and hands each later call its result."""

    kind = "shared input"

    def reason(self, linears: dict[str, Any]) -> str:
        return super().reason(linears) or self._reason_not_to_share(list(linears.values()))

    def __call__(self, *args: Any, **named: Any) -> Any:
        if not (linears := self.fusable()):
            return self.__wrapped__(*args, **named)
        layers = list(linears.values())
        first_input: Tensor | None = None
        first_version = 0
        outputs: dict[int, Tensor] = {}  # by the layer's id

        def fused_call(layer: QuantizedLinear, x: Tensor) -> Tensor:
            nonlocal first_input, first_version
            if first_input is None:
                first_input, first_version = x, x.inplace_version
                outputs.update(zip(map(id, layers), run_on_one_input(layers, x), strict=True))
            if x is first_input and x.inplace_version == first_version and id(layer) in outputs:
                return outputs.pop(id(layer))
            return Layer.__call__(layer, x)

        try:
            for layer in layers:
                vars(layer)["_fused_call"] = fused_call
            return self.__wrapped__(*args, **named)
        finally:
            for layer in layers:
                vars(layer).pop("_fused_call", None)


class _SwiGlu(_Forward):
    """Replaces a SwiGLU MLP's whole forward with one fused call."""

    kind = "MLP"

    def modification(self) -> str:
        cls, row = _known(type(self.parent))
        module = sys.modules[cls.__module__]
        functions = (
            getattr(self.parent if hasattr(self.parent, name) else module, name, None)
            for name in row.activations
        )
        return super().modification() or (
            "" if all(map(is_silu, functions)) else "its activation is not SwiGLU"
        )

    def reason(self, linears: dict[str, Any]) -> str:
        if reason := super().reason(linears) or self._unmet_requirement():
            return reason
        *first, second = linears.values()
        if reason := self._reason_not_to_share(first):
            return reason
        alike = second.fp4_config.layout == _SECOND[first[0].fp4_config.layout]
        return "" if alike else "they are not parallel in the same way"

    def _unmet_requirement(self) -> str:
        _, row = _known(type(self.parent))
        for name, needed in row.needs.items():
            try:
                if (found := attrgetter(name)(self.parent)) != needed:
                    return f"its {name} is {found!r}"
            except AttributeError:
                return f"it lacks {name}"
        return ""

    def __call__(self, *args: Any, **named: Any) -> Any:
        inputs = (*args, *named.values())
        if not (linears := self.fusable()) or len(inputs) != 1:
            return self.__wrapped__(*args, **named)
        (y,) = run_mlp(
            linears, *inputs, activation="swiglu", checkpoint_lvl=self.checkpoint_lvl, save_fp8=self.save_fp8
        )
        return y


class _SwiGluWithBias(_SwiGlu):
    """For PaddleFleet, whose MLP and linears return `(output, bias)`."""

    def reason(self, linears: dict[str, Any]) -> str:
        if reason := super().reason(linears):
            return reason
        first = next(iter(linears))
        if linears[first].bias is not None:  # which its `linear_params()` leaves out
            return f"{first} has a bias"
        hooked = next((name for name, layer in linears.items() if post_hooks_of(layer)), None)
        return f"a hook on {hooked} needs its output" if hooked else ""

    def __call__(self, *args: Any, **named: Any) -> Any:
        y = super().__call__(*args, **named)
        if isinstance(y, tuple):  # it ran unfused, so its last linear has returned the bias too
            return y
        *_, last = self.linears().values()
        return y, last.bias_to_add()


def is_silu(activation: Any) -> bool:
    """Whether it is Paddle's own SiLU or SwiGLU."""
    if isinstance(activation, Layer):
        cls = type(activation)
        return cls is Silu or (
            libraries.dotted_name(cls) in libraries.SILU_LAYERS and libraries.keeps_forward(cls, cls)
        )
    return libraries.package_of(activation) == "paddle" and activation.__name__ in ("silu", "swiglu")


def _known(cls: type) -> Any:
    """Return the library's class that `cls` is or derives from, and its row in the table; or None."""
    for base in cls.__mro__:
        if row := libraries.PARENTS.get(libraries.dotted_name(base)):
            return base, row
    return None


@cache
def _report_modification(parent: str, modification: str) -> None:
    logging.getLogger("paddle_fp4").warning("paddle_fp4: a %s runs unfused: %s.", parent, modification)


def fuse(model: Layer, mlp_checkpoint: int = 0, mlp_fp8: bool = False) -> list[Fusion]:
    """Fuse each layer that a library's table lists, and return how each attention and MLP layer will run."""
    check_level(mlp_checkpoint, "mlp_checkpoint")
    unfuse(model)
    fusions, names = [], usual_names(model)
    for name, parent in model.named_sublayers(include_self=True):
        if isinstance(parent, StackedMlps):
            parent.fusion = mlp_checkpoint, mlp_fp8
            fusions.append(Fusion(names[name], _SwiGlu.kind, parent.why_unfused()))
            continue
        if (known := _known(type(parent))) is None:
            fusions += _unknown(names[name], parent, f"paddle_fp4 has no adapter for {type(parent).__name__}")
            continue
        _, row = known
        forward = _forward_class(row)(parent, mlp_checkpoint, mlp_fp8)
        if not (linears := forward.linears()):
            fusions += _unknown(names[name], parent, "its linears are not those that paddle_fp4 expects")
            continue
        replaced = "forward" in vars(parent)
        reason = "its forward has been replaced" if replaced else forward.reason(linears)
        fusions.append(Fusion(names[name], forward.kind, reason))
        vars(parent).setdefault("forward", forward)
    return fusions


def _forward_class(row: Any) -> type[_SwiGlu | _SharedInput]:
    if not isinstance(row, GatedMlp):
        return _SharedInput
    return _SwiGluWithBias if row.returns_bias else _SwiGlu


def _unknown(name: str, parent: Layer, reason: str) -> list[Fusion]:
    """Return one unfused entry if this looks like an attention or MLP layer with something to fuse."""
    if isinstance(parent, FusedMlp):  # which fuse themselves
        return []
    titles = f"{type(parent).__name__} {name.rpartition('.')[2]}"
    count = sum(
        isinstance(child, QuantizedLinear) or getattr(getattr(child, "weight", None), "ndim", 0) == 2
        for child in parent.children()
    )
    for kind, (pattern, least) in _UNKNOWN.items():
        if count >= least and pattern.search(titles):
            return [Fusion(name, kind, reason)]
    return []


def fuse_like(model: Layer, example: Layer, default: bool) -> None:
    """Fuse each layer if the one of the same name in `example` runs fused, since fusing changes the rounding.

    `default` decides for a layer that `example` lacks.
    """
    names = usual_names(example)
    is_fused = {names[name]: _runs_fused(x) for name, x in example.named_sublayers(include_self=True)}
    fuse(model)
    names = usual_names(model)
    for name, layer in model.named_sublayers(include_self=True):
        if not is_fused.get(names[name], default):
            _unfuse_one(layer)


def _runs_fused(layer: Layer) -> bool:
    if isinstance(layer, StackedMlps):
        return layer.fusion is not None and not layer.why_unfused()
    forward = vars(layer).get("forward")
    return isinstance(forward, _Forward) and not forward.reason(forward.linears())


def unfuse(model: Layer) -> None:
    for layer in model.sublayers(include_self=True):
        _unfuse_one(layer)


def _unfuse_one(layer: Layer) -> None:
    if isinstance(vars(layer).get("forward"), _Forward):
        del vars(layer)["forward"]
    elif isinstance(layer, StackedMlps):
        layer.fusion = None
