"""PaddleFleet, which has layers of its own and a copy of PaddleFormers."""

from paddle_fp4.config.libraries.paddleformers import PADDLEFORMERS
from paddle_fp4.config.libraries.rows import GatedMlp, Library

_COPIED_PARENTS = {
    name.replace("paddleformers.", "paddlefleet.", 1): row for name, row in PADDLEFORMERS.parents.items()
}
_MLP = GatedMlp(
    linears=(("up_gate_proj", "down_proj"),),
    activations=("hidden_act",),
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
    parents=_COPIED_PARENTS | {"paddlefleet.transformer.mlp.MLP": _MLP},
)
