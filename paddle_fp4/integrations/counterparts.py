"""Our class for each of the libraries' linears and stacked experts that has a `forward` of its own.

The libraries' classes are given by their dotted names, so that no library has to be imported.
"""

from __future__ import annotations

from paddle.nn import Layer

from paddle_fp4 import nn
from paddle_fp4.integrations import experts, lora, paddlefleet_linears, refined_recompute
from paddle_fp4.nn.convert import quantized_class

_Rows = dict[str, type[nn.QuantizedLinear]]

_LORA = "peft.lora.lora_layers"
_REFINED = "transformers.refined_recompute"
_MC2 = "transformers.mc2_parallel_linear"

_IN_EVERY_LIBRARY: _Rows = {
    f"{_LORA}.ColumnParallelLoRALinear": lora.Column,
    f"{_LORA}.RowParallelLoRALinear": lora.Row,
    f"{_LORA}.ColumnSequenceParallelLoRALinear": lora.ColumnSequence,
    f"{_LORA}.RowSequenceParallelLoRALinear": lora.RowSequence,
    f"{_REFINED}.RRColumnParallelLinear": refined_recompute.Column,
    f"{_REFINED}.RRRowParallelLinear": refined_recompute.Row,
    f"{_REFINED}.RRColumnSequenceParallelLinear": refined_recompute.ColumnSequence,
    f"{_REFINED}.RRRowSequenceParallelLinear": refined_recompute.RowSequence,
    # These exist only on an NPU with FLAGS_NPU_MC2 set. Their forward is what the mc2 backend does.
    f"{_MC2}.MC2ColumnSeqParallelLinear": nn.ColumnSequenceParallelLinear,
    f"{_MC2}.MC2RowSeqParallelLinear": nn.RowSequenceParallelLinear,
}
_PADDLENLP: _Rows = {
    **_IN_EVERY_LIBRARY,
    f"{_LORA}.LoRALinear": lora.Plain,
}
_PADDLEFORMERS: _Rows = {
    **_IN_EVERY_LIBRARY,
    f"{_LORA}.LoRALinear": lora.Basic,
    f"{_LORA}.FleetLoRALinear": lora.FleetBasic,
    f"{_LORA}.FleetColumnParallelLoRALinear": lora.FleetColumn,
    f"{_LORA}.FleetRowParallelLoRALinear": lora.FleetRow,
    f"{_LORA}.FleetColumnSequenceParallelLoRALinear": lora.FleetColumnSequence,
    f"{_LORA}.FleetRowSequenceParallelLoRALinear": lora.FleetRowSequence,
    f"{_LORA}.LoRAMoeExperts": experts.RoutedLoRA,
    f"{_LORA}.FleetLoRAMoeExperts": experts.SortedLoRA,
    "nn.experts.MoeExperts": experts.Routed,
}
_PADDLEFLEET: _Rows = {
    **_PADDLEFORMERS,  # It holds a copy of PaddleFormers.
    "tensor_parallel.layers.Linear": paddlefleet_linears.Linear,
    "tensor_parallel.layers.ColumnParallelLinear": paddlefleet_linears.ColumnParallelLinear,
    "tensor_parallel.layers.RowParallelLinear": paddlefleet_linears.RowParallelLinear,
    "transformer.moe.moe_expert.GroupedMLPExpert": experts.Sorted,
}
_BY_PACKAGE = {"paddlenlp": _PADDLENLP, "paddleformers": _PADDLEFORMERS, "paddlefleet": _PADDLEFLEET}

COUNTERPARTS: _Rows = {
    f"{package}.{name}": ours for package, rows in _BY_PACKAGE.items() for name, ours in rows.items()
}


def conversion_target(layer: Layer) -> type[nn.QuantizedLinear] | str | None:
    """Return the class that a layer becomes, the reason why it can't be converted, or None for no linear."""
    return quantized_class(layer, COUNTERPARTS)
