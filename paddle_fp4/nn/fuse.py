"""Makes PaddleNLP's attention and MLP layers run their converted linears together.

A parent keeps its class, parameters and hooks, and gets a `forward` of its own that decides at each call.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from paddle import Tensor
from paddle.nn import Layer

from paddle_fp4.core.linear import COLUMN, COLUMN_SEQUENCE, PLAIN, ROW, ROW_SEQUENCE
from paddle_fp4.core.mlp import check_level
from paddle_fp4.nn.base import QuantizedLinear
from paddle_fp4.nn.blocks import run_mlp, run_on_one_input, why_not_plain
from paddle_fp4.nn.names import usual_names

# The layout of an MLP's second linear, for that of its first.
_SECOND = {PLAIN: PLAIN, COLUMN: ROW, COLUMN_SEQUENCE: ROW_SEQUENCE}


@dataclass(frozen=True)
class Fusion:
    name: str  # of the parent
    kind: str
    reason: str  # why its linears run one by one; empty if they are fused


class _Forward:
    """Stands in front of the `forward` of a parent's class."""

    kind: str

    def __init__(self, parent: Layer, checkpoint_lvl: int) -> None:
        self.parent, self.checkpoint_lvl = parent, checkpoint_lvl

    @property
    def __wrapped__(self) -> Any:
        """Also tells `recompute` the signature."""
        return type(self.parent).forward.__get__(self.parent)

    def linears(self) -> dict[str, Any]:
        raise NotImplementedError

    def reason(self, linears: dict[str, Any]) -> str:
        if reason := why_not_plain(linears):
            return reason
        return "their recipes differ" if len({layer.recipe for layer in linears.values()}) > 1 else ""

    @staticmethod
    def _reason_not_to_share(layers: Sequence[QuantizedLinear]) -> str:
        site = layers[0].site
        if any(layer.site is not site for layer in layers) or site.layout not in _SECOND:
            return "they are not parallel in the same way"
        if len(layers) > 1 and (site.backend == "mc2" or (site.backend == "auto" and site.prefer_mc2)):
            return "MC2 fuses a collective with one matmul only"
        return ""


class _SharedInput(_Forward):
    kind = "shared input"

    def linears(self) -> dict[str, Any]:
        return {name: self.parent._sub_layers[name] for name in ("q_proj", "k_proj", "v_proj")}

    def reason(self, linears: dict[str, Any]) -> str:
        return super().reason(linears) or self._reason_not_to_share(list(linears.values()))

    def __call__(self, *args: Any, **named: Any) -> Any:
        linears = self.linears()
        if self.reason(linears):
            return self.__wrapped__(*args, **named)
        layers = list(linears.values())
        shared: list[tuple[Tensor, int]] = []  # the input that the first of them was given, and its version
        outputs: dict[int, Tensor] = {}

        def answer(layer: QuantizedLinear, x: Tensor) -> Tensor:
            if not shared:
                shared.append((x, x.inplace_version))
                outputs.update(zip(map(id, layers), run_on_one_input(layers, x), strict=True))
            if shared[0][0] is x and shared[0][1] == x.inplace_version and id(layer) in outputs:
                return outputs.pop(id(layer))
            return Layer.__call__(layer, x)

        try:
            for layer in layers:
                vars(layer)["_answer"] = answer
            return self.__wrapped__(*args, **named)
        finally:
            for layer in layers:
                vars(layer).pop("_answer", None)


class _SwiGlu(_Forward):
    kind = "MLP"

    def linears(self) -> dict[str, Any]:
        layers = self.parent._sub_layers
        first = ["gate_up_fused_proj"] if "gate_up_fused_proj" in layers else ["gate_proj", "up_proj"]
        return {name: layers[name] for name in (*first, "down_proj")}

    def reason(self, linears: dict[str, Any]) -> str:
        *first, second = linears.values()
        if not vars(self.parent).get("fuse_swiglu", True):
            return "its activation is not SwiGLU"
        if reason := super().reason(linears) or self._reason_not_to_share(first):
            return reason
        return (
            ""
            if second.site.layout == _SECOND[first[0].site.layout]
            else "they are not parallel in the same way"
        )

    def __call__(self, x: Tensor) -> Any:
        linears = self.linears()
        if self.reason(linears):
            return self.__wrapped__(x)
        return run_mlp(linears, x, "swiglu", self.checkpoint_lvl)[0]


_PARENTS: dict[str, type[_Forward]] = {
    "paddlenlp.transformers.llama.modeling.LlamaAttention": _SharedInput,
    "paddlenlp.transformers.llama.modeling.LlamaMLP": _SwiGlu,
    "paddlenlp.transformers.qwen2.modeling.Qwen2Attention": _SharedInput,
    "paddlenlp.transformers.qwen2.modeling.Qwen2MLP": _SwiGlu,
}


def fuse(model: Layer, mlp_checkpoint: int = 0) -> list[Fusion]:
    """Fuse each layer whose `forward` is one that is known here, and say how it will run."""
    check_level(mlp_checkpoint, "mlp_checkpoint")
    unfuse(model)
    fusions, names = [], usual_names(model)
    for name, parent in model.named_sublayers(include_self=True):
        author = next(cls for cls in type(parent).__mro__ if "forward" in vars(cls))
        kind = _PARENTS.get(f"{author.__module__}.{author.__name__}")
        if kind is None or "qkv_proj" in parent._sub_layers:
            continue
        if "forward" in vars(parent):
            fusions.append(Fusion(names[name], kind.kind, "its forward has been replaced"))
            continue
        forward = vars(parent)["forward"] = kind(parent, mlp_checkpoint)
        fusions.append(Fusion(names[name], kind.kind, forward.reason(forward.linears())))
    return fusions


def unfuse(model: Layer) -> None:
    for layer in model.sublayers(include_self=True):
        if isinstance(vars(layer).get("forward"), _Forward):
            del vars(layer)["forward"]
