"""A Trainer callback that shows what quantization does to each layer."""

from __future__ import annotations

import functools
import json
import math
from pathlib import Path
from typing import Any, NamedTuple

from paddle_fp4.config.libraries import WITH_TRAINER
from paddle_fp4.integrations.trainer.library import Callback, logger
from paddle_fp4.nn import MLP, GroupedMLP, QuantizedLinear, quality
from paddle_fp4.nn.names import usual_names
from paddle_fp4.nn.stacked import StackedLinears
from paddle_fp4.paddle_api.layers import reads_input

_REPORTERS = {f"{library}.trainer.integrations" for library in WITH_TRAINER}


class _MlpStart(NamedTuple):
    """The part of an MLP that computes the input of its last linear."""

    linears: list[Any]
    activation: str


def _fused_mlps(model: Any) -> dict[int, _MlpStart]:
    """Return the MLPs that run as one step, by the id of their last linear."""
    found = {}
    for parent in model.sublayers(include_self=True):
        forward = parent.forward
        if isinstance(parent, MLP):
            start, last = _MlpStart([parent.fc1], parent.activation), parent.fc2
        elif getattr(forward, "kind", None) == "MLP" and not forward.reason(forward.linears()):
            *first, last = forward.linears().values()
            start = _MlpStart(first, "swiglu")
        else:
            continue
        if not reads_input(last):
            found[id(last)] = start
    return found


class FP4Monitor(Callback):
    """A Trainer callback that logs each layer's SNR, outliers and count of non-finite values.

    It measures the first micro-batch of a step, does not change the loss, and costs nothing at other steps.
    Each rank logs its own shards, and rank 0 appends them to `fp4_monitor.jsonl` in the output folder.
    The key `fp4_monitor` adds one for you.

    Args:
        interval: The number of steps between logs.
        trainer: The Trainer. If it is given, the figures also go to the loggers in its `report_to`.

    Example:
        >>> from paddle_fp4.nlp import FP4Monitor
        >>> trainer.add_callback(FP4Monitor(100, trainer))  # doctest: +SKIP
    """

    def __init__(self, interval: int, trainer: Any = None) -> None:
        if isinstance(interval, bool) or not isinstance(interval, int) or interval < 1:
            raise ValueError(f"interval={interval!r} is not a whole number of steps above 0.")
        self.interval, self._trainer = interval, trainer
        self._hooks: list[Any] = []
        self._rows: dict[str, dict[str, Any]] = {}

    def on_step_begin(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        if (state.global_step + 1) % self.interval:
            return
        names, mlps = usual_names(model), _fused_mlps(model)
        grouped: set[int] = set()
        for name, layer in model.named_sublayers():
            if isinstance(layer, GroupedMLP):
                grouped |= {id(layer.fc1), id(layer.fc2)}  # A hook on these would unfuse it.
            if isinstance(layer, GroupedMLP | StackedLinears):
                if id(layer) not in grouped:
                    hook = functools.partial(self._measure_experts, names[name])
                    self._hooks.append(layer.register_forward_pre_hook(hook))
            elif id(layer) in mlps:
                # A hook on this layer would unfuse the MLP, and change its rounding and its memory.
                start = mlps[id(layer)]
                hook = functools.partial(self._measure_in_mlp, names[name], layer, start)
                self._hooks.append(start.linears[-1].register_forward_pre_hook(hook))
            elif isinstance(layer, QuantizedLinear):
                self._hooks.append(
                    layer.register_forward_pre_hook(functools.partial(self._measure, names[name]))
                )

    def _measure_in_mlp(
        self, name: str, layer: QuantizedLinear, start: _MlpStart, _: Any, inputs: tuple[Any, ...]
    ) -> None:
        if name not in self._rows and inputs:
            self._measure(name, layer, (quality.mlp_hidden(inputs[0], start.linears, start.activation),))

    def _measure_experts(self, name: str, layer: Any, inputs: tuple[Any, ...]) -> None:
        first = layer.fc1 if isinstance(layer, GroupedMLP) else layer
        if name not in self._rows and len(inputs) > 1 and inputs[0].shape[0]:
            self._add_row(name, first.recipe, *first.busiest(*inputs))

    def _measure(self, name: str, layer: QuantizedLinear, inputs: tuple[Any, ...]) -> None:
        if name in self._rows or not inputs:
            return
        x, weight = inputs[0], layer.matrix
        if x.shape[-1] != weight.shape[0]:
            # A row-parallel layer that takes the whole input.
            x = x.detach().split(layer.world_size, axis=-1)[layer.model_parallel_group.rank]
        self._add_row(name, layer.recipe, x, weight)

    def _add_row(self, name: str, recipe: Any, x: Any, weight: Any) -> None:
        share, energy = quality.outliers(x, recipe)
        self._rows[name] = {
            "snr_db": quality.output_snrs(x, weight, [recipe])[0],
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
            self._report(args, state, control, rows)

    def _report(self, args: Any, state: Any, control: Any, rows: dict[str, dict[str, Any]]) -> None:
        """Call the reporters directly: `Trainer.log` would print it all again, and cancel this step's log."""
        if self._trainer is None:
            return
        figures = {f"fp4/{key}/{name}": value for name, row in rows.items() for key, value in row.items()}
        figures["fp4/worst_snr_db"] = min(row["snr_db"] for row in rows.values())
        figures["fp4/all_non_finite"] = sum(row["non_finite"] for row in rows.values())
        finite = {key: float(value) for key, value in figures.items() if math.isfinite(value)}
        for callback in self._trainer.callback_handler.callbacks:
            if any(cls.__module__ in _REPORTERS for cls in type(callback).__mro__):
                callback.on_log(args, state, control, logs=dict(finite), model=self._trainer.model)
