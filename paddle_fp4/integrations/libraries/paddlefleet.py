"""PaddleFleet, which has layers of its own and a copy of PaddleFormers."""

from collections.abc import Mapping
from typing import TypeVar

from paddle_fp4.integrations.libraries.paddleformers import PADDLEFORMERS
from paddle_fp4.integrations.libraries.rows import GatedMlp, Library

T = TypeVar("T")


def _in_the_copy(name: str) -> str:
    return name.replace("paddleformers.", "paddlefleet.", 1)


def _copied(rows: Mapping[str, T]) -> dict[str, T]:
    return {_in_the_copy(name): row for name, row in rows.items()}


_MLP = GatedMlp(
    (("up_gate_proj", "down_proj"),),
    ("hidden_act",),
    needs={
        "config.gated_linear_unit": True,
        "config.activation_func_clamp_value": None,
        "config.glu_linear_offset": 0,
    },
    returns_bias=True,
)

PADDLEFLEET = Library(
    "paddlefleet",
    title="PaddleFleet",
    linears=_copied(PADDLEFORMERS.linears)
    | {
        f"paddlefleet.tensor_parallel.layers.{name}": f"integrations.paddlefleet_linears.{name}"
        for name in ("Linear", "ColumnParallelLinear", "RowParallelLinear")
    }
    | {"paddlefleet.transformer.moe.moe_expert.GroupedMLPExpert": "integrations.experts.Sorted"},
    parents=_copied(PADDLEFORMERS.parents) | {"paddlefleet.transformer.mlp.MLP": _MLP},
    recompute=tuple(map(_in_the_copy, PADDLEFORMERS.recompute)),
    recompute_on_hook=("paddlefleet.tensor_parallel.random",),
)
