"""Notes the largest input of each `nvfp4_qat` layer beside saved weights, for `export --activations`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import paddle

from paddle_fp4.core.writing import write_json
from paddle_fp4.nn.base import QuantizedLinear
from paddle_fp4.nn.names import usual_names, without_lora
from paddle_fp4.ops.state import RunningAmax

VERSION = 1
FILES = "fp4_inputs.rank*of*.json"


def amaxes_of(model: Any) -> dict[str, float]:
    """By the layer's name in saved weights. Stacked experts have one for each weight, under its name."""
    inner = without_lora(model)
    names, amaxes = usual_names(inner), {}
    for name, layer in inner.named_sublayers(include_self=True):
        if isinstance(layer, QuantizedLinear) and layer.fp4_state is not None:
            for key, record in layer.fp4_state.named_sublayers(prefix=names[name]):
                if isinstance(record, RunningAmax):
                    amaxes[key.removesuffix(".input")] = record.value
    return amaxes


def write(model: Any, folder: Path, step: int) -> None:
    """Each rank has seen other tokens or columns, and writes its own file. An earlier run's files go."""
    rank, ranks = paddle.distributed.get_rank(), paddle.distributed.get_world_size()
    own = folder / f"fp4_inputs.rank{rank}of{ranks}.json"
    for path in folder.glob(FILES):
        if path == own or not path.name.endswith(f"of{ranks}.json"):
            path.unlink(missing_ok=True)
    if amaxes := amaxes_of(model):
        # The step ties the file to the recipe record, whose digests tie both to the weights.
        write_json(own, {"version": VERSION, "step": step, "amax": amaxes})
