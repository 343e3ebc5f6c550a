"""A Trainer callback that shows what quantization does to each layer."""

from __future__ import annotations

import functools
import json
import math
from pathlib import Path
from typing import Any

from paddle_fp4.nlp import quality
from paddle_fp4.nlp.library import Callback, logger
from paddle_fp4.nn import QuantizedLinear
from paddle_fp4.nn.names import usual_names


class FP4Monitor(Callback):
    """Every `interval` steps, logs each layer's SNR, outliers and non-finite count on the first micro-batch.

    Each rank logs its own shards, and rank 0 appends them to `fp4_monitor.jsonl` in the output folder.
    Between those steps the layers carry no hook.
    """

    def __init__(self, interval: int) -> None:
        if isinstance(interval, bool) or not isinstance(interval, int) or interval < 1:
            raise ValueError(f"interval={interval!r} is not a whole number of steps above 0.")
        self.interval = interval
        self._hooks: list[Any] = []
        self._rows: dict[str, dict[str, Any]] = {}

    def on_step_begin(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        if (state.global_step + 1) % self.interval == 0:
            names = usual_names(model)
            self._hooks += [
                layer.register_forward_pre_hook(functools.partial(self._measure, names[name]))
                for name, layer in model.named_sublayers()
                if isinstance(layer, QuantizedLinear)
            ]

    def _measure(self, name: str, layer: QuantizedLinear, inputs: tuple[Any, ...]) -> None:
        if name in self._rows or not inputs:
            return
        x, weight = inputs[0], layer.matrix
        if x.shape[-1] != weight.shape[0]:
            # A row-parallel layer that takes the whole input.
            x = x.detach().split(layer.world_size, axis=-1)[layer.model_parallel_group.rank]
        share, energy = quality.outliers(x, layer.recipe)
        self._rows[name] = {
            "snr_db": quality.output_snrs(x, weight, [layer.recipe])[0],
            "outlier_share": share,
            "outlier_energy": energy,
            "non_finite": quality.count_non_finite(x) + quality.count_non_finite(weight),
        }

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        rows, self._rows = self._rows, {}
        if not rows:
            return
        width = max(map(len, rows))
        lines = [
            f"  {name:{width}}  SNR {row['snr_db']:5.1f} dB  outliers {row['outlier_share']:.2%} "
            f"({row['outlier_energy']:.0%} of the energy)  non-finite {row['non_finite']}"
            for name, row in rows.items()
        ]
        logger().info("\n".join([f"FP4 layers at step {state.global_step}:", *lines]))
        if state.is_world_process_zero:
            with Path(args.output_dir, "fp4_monitor.jsonl").open("a") as file:
                for name, row in rows.items():
                    finite = {key: value if math.isfinite(value) else None for key, value in row.items()}
                    print(json.dumps({"step": state.global_step, "layer": name, **finite}), file=file)
