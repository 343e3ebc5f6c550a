"""`paddle.optimizer.AdamW` with 8- and 16-bit state, and no master weights for bf16 matrices."""

from __future__ import annotations

import logging
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from paddle_fp4.core.tensor import dtype_name
from paddle_fp4.optim import blocks, state
from paddle_fp4.optim.clipping import Clipping, Update, clips_by_norm
from paddle_fp4.optim.gradients import Fp8Gradients, fp8_gradient_of
from paddle_fp4.optim.state import Betas
from paddle_fp4.optim.store import StateStore
from paddle_fp4.paddle_api import optimizer as stock
from paddle_fp4.paddle_api.amp import exact_ops
from paddle_fp4.paddle_api.optimizer import ParameterGroup
from paddle_fp4.paddle_api.pipeline import has_stages, mark_shared_weights_at_first_step
from paddle_fp4.paddle_api.spread import expert_groups
from paddle_fp4.paddle_api.spread_clipping import multiply_in_place
from paddle_fp4.paddle_api.tensors import has_data
from paddle_fp4.paddle_api.writes import reporting_step

_log = logging.getLogger("paddle_fp4")
_Pairs = list[tuple[Tensor, Tensor | None]]


class AdamW(stock.AdamWBase):
    """A drop-in `paddle.optimizer.AdamW` that needs less memory.

    A matrix's first moment is e4m3 and its second bf16. A bf16 matrix has no float32 master weight: its
    updates are rounded stochastically. Vectors and small tensors keep float32 state.

    Args:
        *args: The arguments of `paddle.optimizer.AdamW`. `amsgrad` and `lazy_mode` must be False, and
            `multi_precision` has no effect.
        **kwargs: The same, by name.

    Example:
        >>> layer = fp4.Linear(64, 64)
        >>> optimizer = fp4.AdamW(1e-3, parameters=layer.parameters(), weight_decay=0.1)
        >>> layer(paddle.randn([8, 64])).mean().backward()
        >>> optimizer.step()
        >>> optimizer.clear_grad()
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for option in ("amsgrad", "lazy_mode"):
            if stock.argument(self, option):
                raise ValueError(f"fp4.AdamW does not have {option}=True. Use paddle.optimizer.AdamW for it.")
        for parameter in stock.parameters(self):
            _check_parameter(parameter)
        if has_stages():
            mark_shared_weights_at_first_step()
        self._store = StateStore(stock.parameters(self), stock.master_weights(self))
        self._fp8: Fp8Gradients | None = None
        self._parameters_to_minimize: list[Tensor] | None = None
        self._warned_of_groups = False
        # False under a Trainer, which clears the gradients after each step: no need to write the clip there.
        self._gradients_outlive_step = True
        # A Trainer's checkpoint format may need the stock form from `state_dict`. If it only reads that, the
        # copy can stay on the host.
        self._saves_stock_form = self._saves_from_host = False

    def use_fp8_gradients(self, model: paddle.nn.Layer, group: Any = None, scaler: Any = None) -> None:
        """Keep the weight gradients of a model's converted linears in FP8, also on their way between ranks.

        Call it before DataParallel or fleet wraps the model.

        Args:
            model: The model, with its linears already converted.
            group: The data-parallel group to average over. By default fleet's, or else all ranks.
            scaler: The `GradScaler`, if there is one.

        Example:
            >>> layer = fp4.Linear(64, 64)
            >>> optimizer = fp4.AdamW(1e-3, parameters=layer.parameters())
            >>> optimizer.use_fp8_gradients(layer)
            >>> layer(paddle.randn([8, 64])).mean().backward()
            >>> layer.weight.grad is None
            True
            >>> optimizer.step()
        """
        for each in (*stock.groups(self), stock.as_one_group(self)):
            if each.grad_clip is not None and not clips_by_norm(each.grad_clip):
                raise ValueError(
                    f"FP8 gradients do not go with {type(each.grad_clip).__name__}. "
                    "Use ClipGradByGlobalNorm or ClipGradByNorm."
                )
        self._fp8 = Fp8Gradients(model, stock.parameters(self), self._store.states, group, scaler)

    def step(self) -> None:
        parameters = stock.parameters(self)
        pairs = [(p, gradient) for p in parameters if (gradient := stock.gradient_of(p)) is not None]
        self._update(stock.groups(self), pairs, parameters)

    def minimize(
        self, loss: Tensor, startup_program: Any = None, parameters: Any = None, no_grad_set: Any = None
    ) -> Any:
        self._parameters_to_minimize = parameters
        try:
            return super().minimize(loss, startup_program, parameters, no_grad_set)
        finally:
            self._parameters_to_minimize = None

    def state_dict(self) -> dict[str, Any]:
        # Sharded checkpoints join and cut the state of slices by element, which FP8 blocks don't allow.
        if self._saves_stock_form or any(map(self._store.is_slice, stock.parameters(self))):
            self._store.expose_stock_forms(stock.parameters(self), self._saves_from_host)
        return {**super().state_dict(), **self._store.entries()}

    def sharded_state_dict(self, model_sharded_state_dict: Any) -> Any:
        """Return the state in stock AdamW's form. Whatever is loaded into it is used from the next step."""
        self._store.expose_stock_forms(stock.parameters(self), self._saves_from_host)
        return super().sharded_state_dict(model_sharded_state_dict)

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load what this class or `paddle.optimizer.AdamW` has saved."""
        parameters = [(p, _betas(group)) for group in stock.groups(self) for p in group.parameters]
        with exact_ops():
            loaded = self._store.read(state_dict, parameters, stock.argument(self, "name"))
        super().set_state_dict({key: state_dict[key] for key in state_dict.keys() & {"LR_Scheduler"}})
        self._store.replace(loaded)

    load_state_dict = set_state_dict

    @staticmethod
    def to_stock(state_dict: Mapping[str, Any]) -> dict[str, Any]:
        """Convert a saved state, so that training can go on with Paddle's own optimizer.

        Args:
            state_dict: What this class's `state_dict` returned.

        Returns:
            A state dict for `paddle.optimizer.AdamW(multi_precision=True)`.

        Example:
            >>> layer = fp4.Linear(64, 64)
            >>> optimizer = fp4.AdamW(1e-3, parameters=layer.parameters())
            >>> layer(paddle.randn([8, 64])).mean().backward()
            >>> optimizer.step()
            >>> stock = paddle.optimizer.AdamW(1e-3, parameters=layer.parameters(), multi_precision=True)
            >>> stock.set_state_dict(fp4.AdamW.to_stock(optimizer.state_dict()))
        """
        entries = {key: value for key, value in state_dict.items() if not state.is_own_key(key)}
        own = state.by_parameter({key: state_dict[key] for key in state_dict if key not in entries})
        with exact_ops():
            if masters := entries.pop("master_weights", None):
                entries["master_weights"] = {name: state.master_copy(name, masters[name]) for name in masters}
            for name, fields in own.items():
                entries |= state.read_own(name, fields).stock_entries(name)
        return entries

    def _step_with_gradients(self, gradients: _Pairs) -> None:
        """Step as stock AdamW does when it is given the gradients: groups keep only their learning rates."""
        defaults = stock.as_one_group(self)
        if not self._warned_of_groups and any(
            _settings(group) != _settings(defaults) for group in stock.groups(self)
        ):
            self._warned_of_groups = True
            _log.warning(
                "Under MixPrecisionOptimizer or minimize, a parameter group's own weight_decay, betas, "
                "epsilon and grad_clip have no effect, as with stock AdamW. "
                "To spare some parameters the weight decay, use apply_decay_param_fun."
            )
        self._update([defaults], gradients, self._parameters_to_minimize or defaults.parameters)
        # Under sharding, stock AdamW gives an unused parameter moments, and wants them when it resumes.
        for parameter, gradient in gradients:
            if gradient is None and not parameter.stop_gradient:
                self._store.state_of(parameter, _betas(defaults))

    def _prepare_to_load(self, parameters: list[Tensor]) -> None:
        betas = {p.name: _betas(group) for group in stock.groups(self) for p in group.parameters}
        for parameter in parameters:
            self._store.state_of(parameter, betas[parameter.name])
        self._store.expose_stock_forms(parameters, on_host=False)

    def _update(self, groups: list[ParameterGroup], pairs: _Pairs, chosen: list[Tensor]) -> None:
        """Take one step. `pairs` has the ordinary gradients, and `chosen` selects among the FP8 ones."""
        with reporting_step(self), exact_ops():
            self._store.knows_shared_weights = True
            self._store.read_back_stock_forms()
            updates = self._collect_updates(pairs, chosen)
            clippings = []
            for group in groups:
                of_group = [updates.pop(id(p)) for p in group.parameters if id(p) in updates]
                clippings.append(Clipping(group.grad_clip, group.parameters, of_group))
            if updates:
                _, stray = updates.popitem()
                raise ValueError(
                    f"{stray.parameter.name} is not among the optimizer's parameters. "
                    "fp4.AdamW does not go with sharding stage 3, nor with comm_overlap without split_param."
                )
            skip = self._should_skip(clippings)
            for group, clipping in zip(groups, clippings, strict=True):
                if skip:
                    # As in stock AdamW, even a skipped step leaves a state to save or to load into.
                    for update in clipping.updates:
                        self._store.state_of(update.parameter, _betas(group))
                else:
                    clipping.apply()
                    self._run_kernels(group, clipping.updates)
                if self._gradients_outlive_step:
                    _write_factors_into_gradients(clipping.updates)

    def _collect_updates(self, pairs: _Pairs, chosen: list[Tensor]) -> dict[int, Update]:
        updates = {}
        for parameter, gradient in pairs:
            if gradient is None or not has_data(gradient):
                continue
            if not parameter.stop_gradient and 0 not in parameter.shape:
                _check_gradient(parameter, gradient)
                updates[id(parameter)] = Update(parameter, gradient)
        weights = [weight for weight in chosen if fp8_gradient_of(weight) and not weight.stop_gradient]
        if self._fp8:
            unscale = self._unscale_factor(self._fp8.scaler, self._fp8.divisor)
            for weight, total in self._fp8.averaged(weights):
                updates[id(weight)] = Update(weight, total, factor=unscale, gradient_factor=unscale)
        elif weights:
            raise RuntimeError(
                f"{weights[0].name} has an FP8 gradient. Call use_fp8_gradients on this optimizer too."
            )
        return updates

    def _unscale_factor(self, scaler: Any, divisor: int) -> Tensor | None:
        """Return the factor for the FP8 gradients, which a GradScaler can't see and so has not unscaled."""
        if scaler is None and stock.found_inf(self) is not None:
            raise RuntimeError("A GradScaler took this step. Pass it to use_fp8_gradients as `scaler`.")
        if scaler is None or not scaler.is_enable():
            return None if divisor == 1 else paddle.full([1], 1 / divisor, "float32")
        return 1 / divisor / stock.loss_scale(scaler).astype("float32").reshape([1])

    def _should_skip(self, clippings: list[Clipping]) -> bool:
        found_inf = stock.found_inf(self)
        skip = bool(found_inf)
        if self._fp8:
            probes = [vector for clipping in clippings for vector in clipping.overflow_probes()]
            skip = self._fp8.overflowed_anywhere(probes, skip, expert_groups(stock.parameters(self)))
        if found_inf is not None:
            stock.set_found_inf(self, skip)
        elif skip:
            _log.warning("fp4.AdamW skips a step: a gradient's norm is NaN or Inf, here or on another rank.")
        return skip

    def _run_kernels(self, group: ParameterGroup, updates: list[Update]) -> None:
        betas = _betas(group)
        base_rate = float(self.get_lr())
        epsilon = float(group.epsilon)
        decay = float(group.weight_decay)
        lr_ratio = stock.argument(self, "lr_ratio")
        has_decay = stock.argument(self, "apply_decay_param_fun")
        for update in updates:
            parameter = update.parameter
            parameter_state = self._store.state_of(parameter, betas)
            inputs = {
                "weight": parameter,
                "master": self._store.master_of(parameter),
                "factor": update.factor,
            }
            own_ratio = (getattr(parameter, "optimize_attr", None) or {}).get("learning_rate", 1)
            rate = base_rate * (float(own_ratio) * (float(lr_ratio(parameter)) if lr_ratio else 1))
            step = parameter_state.count_step(betas, parameter.dtype != paddle.float32)
            correction = math.sqrt(1 - betas.beta2**step)
            blocks.run(
                "adamw",
                inputs | parameter_state.moments() | blocks.as_inputs("gradient", update.gradient),
                beta1=betas.beta1,
                beta2=betas.beta2,
                step_size=rate * correction / (1 - betas.beta1**step),
                epsilon=epsilon * correction,
                decay=rate * decay if has_decay is None or has_decay(parameter.name) else 0.0,
                # Not the name nor the rank, which differ between the replicas of a tied or shared weight.
                seed=step,
            )


def _write_factors_into_gradients(updates: list[Update]) -> None:
    """Paddle's GradScaler and global clip change the gradients in place, which a loop may read or add to."""
    for update in updates:
        if update.gradient_factor is None:
            continue
        if accumulator := fp8_gradient_of(update.parameter):
            accumulator.factor = update.gradient_factor
        else:
            multiply_in_place(update.gradient, update.gradient_factor)


def _betas(group: ParameterGroup) -> Betas:
    # Rounded to float32 as in the kernels, so that the bias corrections match.
    return Betas(float(np.float32(float(group.beta1))), float(np.float32(float(group.beta2))))


def _settings(group: ParameterGroup) -> tuple[Any, ...]:
    clip = stock.innermost_clip(group.grad_clip)
    return id(clip), _betas(group), float(group.epsilon), float(group.weight_decay)


def _check_parameter(parameter: Tensor) -> None:
    if parameter.stop_gradient:
        return
    if (dtype := dtype_name(parameter.dtype)) not in ("float32", "bfloat16", "float16"):
        raise TypeError(f"{parameter.name} is {dtype}. fp4.AdamW takes float32, bfloat16 and float16.")
    if getattr(parameter, "regularizer", None) is not None:
        raise ValueError(f"{parameter.name} has a regularizer, which fp4.AdamW lacks. Use weight_decay.")


def _check_gradient(parameter: Tensor, gradient: Tensor) -> None:
    if gradient.is_selected_rows():
        raise TypeError(f"The gradient of {parameter.name} is sparse. fp4.AdamW needs sparse=False.")
    if fp8_gradient_of(parameter):
        raise RuntimeError(
            f"{parameter.name} has a full gradient beside its FP8 one. Call use_fp8_gradients before "
            "DataParallel wraps the model, and leave mp_fused_linear_param_grad_add off."
        )
