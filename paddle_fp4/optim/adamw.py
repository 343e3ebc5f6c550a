"""`paddle.optimizer.AdamW` with 8- and 16-bit state, and no master copy of bf16 matrices."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.distributed.fleet.utils.hybrid_parallel_util import obtain_optimizer_parameters_list

from paddle_fp4.core.tensor import dtype_name
from paddle_fp4.ops.amp import exact_ops
from paddle_fp4.optim import blocks, state
from paddle_fp4.optim.clipping import Clipping, Update, clips_by_norm
from paddle_fp4.optim.gradients import Fp8Gradients, kept_gradient
from paddle_fp4.optim.state import State

_log = logging.getLogger("paddle_fp4")
_Group = Mapping[str, Any]


class AdamW(paddle.optimizer.AdamW):
    """Takes `paddle.optimizer.AdamW`'s arguments. docs/optimizer.md says what it keeps, and how."""

    def __init__(self, *args: Any, lr_ratio: Callable[[Tensor], float] | None = None, **kwargs: Any) -> None:
        # Paddle refuses `lr_ratio` on the CPU, for want of a kernel.
        super().__init__(*args, **kwargs)
        self._lr_ratio: Callable[[Tensor], float] | None = lr_ratio or self._lr_ratio
        for option in ("amsgrad", "lazy_mode"):
            if getattr(self, f"_{option}", False):
                raise ValueError(f"fp4.AdamW does not have {option}=True. Use paddle.optimizer.AdamW for it.")
        for parameter in self._parameters():
            _check_parameter(parameter)
        # Fleet keeps master weights in step across ranks only under this.
        self._multi_precision = True
        self._states: dict[str, State] = {}
        self._fp8: Fp8Gradients | None = None

    def use_fp8_gradients(self, model: paddle.nn.Layer, group: Any = None, scaler: Any = None) -> None:
        """Keep the weight gradients of `model`'s converted linears in FP8, and average them over `group`.

        Call it before DataParallel or fleet wraps the model. `scaler` is the GradScaler, if there is one.
        """
        for settings, _ in self._groups():
            if (clip := self._clip_of(settings)) is not None and not clips_by_norm(clip):
                raise ValueError(
                    f"FP8 gradients do not go with {type(clip).__name__}. "
                    "Use ClipGradByGlobalNorm or ClipGradByNorm."
                )
        self._fp8 = Fp8Gradients(model, self._parameters(), group, scaler)
        self._share_steps()

    def step(self) -> None:
        trained = (parameter for parameter in self._parameters() if not parameter.stop_gradient)
        self._apply_optimize(None, None, [(parameter, _gradient_of(parameter)) for parameter in trained])

    def state_dict(self) -> dict[str, Any]:
        entries: dict[str, Any] = super().state_dict()
        for name, moments in self._states.items():
            entries |= moments.entries(name)
        return entries

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load what this class or `paddle.optimizer.AdamW` has saved."""
        saved, masters = state.by_parameter(state_dict), state_dict.get("master_weights") or {}
        states, master_weights, absent = {}, {}, []
        with exact_ops():
            for group, parameters in self._groups():
                for parameter in parameters:
                    name = parameter.name
                    fields = saved.pop(name, None) or saved.pop(f"{name}_{self._name}", None)
                    if fields is None:
                        absent += [] if parameter.stop_gradient else [name]
                    elif "beta1_pow_acc" in fields:
                        states[name] = state.read_stock(parameter, fields, self._betas(group))
                    else:
                        states[name] = state.read_own(name, fields, parameter.shape)
                    if name in masters and state.needs_master(parameter):
                        master_weights[name] = state.master_copy(name, masters[name])
        if absent and saved:
            raise ValueError(
                f"The state has nothing for {absent[0]}, and has entries for {next(iter(saved))}, which the "
                "optimizer lacks. Paddle names parameters in order of creation: build the model as before."
            )
        super().set_state_dict({key: state_dict[key] for key in state_dict.keys() & {"LR_Scheduler"}})
        self._states, self._master_weights = states, master_weights
        self._share_steps()

    load_state_dict = set_state_dict

    @staticmethod
    def to_stock(state_dict: Mapping[str, Any]) -> dict[str, Any]:
        """Return this class's `state_dict` as that of `paddle.optimizer.AdamW(multi_precision=True)`."""
        stock = {key: state_dict[key] for key in state_dict.keys() & {"LR_Scheduler"}}
        with exact_ops():
            if masters := state_dict.get("master_weights"):
                stock["master_weights"] = {name: state.master_copy(name, masters[name]) for name in masters}
            for name, fields in state.by_parameter(state_dict).items():
                stock |= state.read_own(name, fields).stock_entries(name)
        return stock

    def _apply_optimize(
        self,
        loss: Any,
        startup_program: Any,
        params_grads: Iterable[tuple[Tensor, Tensor | None]],
        param_group_idx: int = 0,
    ) -> None:
        """`minimize` and fleet's wrappers come here with the gradients, and do not call `step`."""
        with exact_ops():
            updates, groups = self._collect(params_grads), self._groups()
            clippings = [
                Clipping(self._clip_of(group), [updates.pop(id(p)) for p in parameters if id(p) in updates])
                for group, parameters in groups
            ]
            if updates:
                raise ValueError(
                    f"{updates.popitem()[1].parameter.name} is not among the optimizer's parameters."
                )
            if self._should_skip(clippings):
                return
            for (group, _), clipping in zip(groups, clippings, strict=True):
                clipping.apply()
                self._apply(group, clipping.updates)
            self._share_steps()

    def _parameters(self) -> list[Tensor]:
        return list(obtain_optimizer_parameters_list(self))

    def _groups(self) -> list[tuple[_Group, list[Tensor]]]:
        if self._param_groups and isinstance(self._param_groups[0], dict):
            return [(group, group["params"]) for group in self._param_groups]
        return [({}, self._parameter_list)]

    def _setting(self, group: _Group, name: str) -> float:
        return float(group.get(name, getattr(self, f"_{name}")))

    def _clip_of(self, group: _Group) -> Any:
        return group.get("grad_clip", self._grad_clip)

    def _betas(self, group: _Group) -> tuple[float, float]:
        # As the kernels will have them, so that the bias corrections match.
        beta1, beta2 = (float(np.float32(self._setting(group, name))) for name in ("beta1", "beta2"))
        return beta1, beta2

    def _share_steps(self) -> None:
        for weight in self._fp8.weights if self._fp8 else ():
            weight._fp8_gradient.step = self._states[weight.name].step if weight.name in self._states else 0

    def _collect(self, params_grads: Iterable[tuple[Tensor, Tensor | None]]) -> dict[int, Update]:
        updates = {}
        for parameter, gradient in params_grads:
            if kept_gradient(parameter) and not self._fp8:
                raise RuntimeError(
                    f"{parameter.name} has an FP8 gradient. Call use_fp8_gradients on this optimizer too."
                )
            if gradient is not None and gradient._is_initialized() and 0 not in parameter.shape:
                _check_gradient(parameter, gradient)
                updates[id(parameter)] = Update(parameter, gradient)
        if self._fp8:
            unscale = self._unscale(self._fp8.scaler)
            updates |= {id(weight): Update(weight, total, unscale) for weight, total in self._fp8.take()}
        return updates

    def _unscale(self, scaler: Any) -> Tensor | None:
        """A GradScaler has unscaled the gradients that it can see, which the FP8 ones are not."""
        if scaler is None and self._get_auxiliary_var("found_inf") is not None:
            raise RuntimeError("A GradScaler took this step. Pass it to use_fp8_gradients as `scaler`.")
        return 1 / scaler._scale.astype("float32").reshape([1]) if scaler and scaler.is_enable() else None

    def _should_skip(self, clippings: list[Clipping]) -> bool:
        found_inf = self._get_auxiliary_var("found_inf")
        skip = bool(found_inf)
        if self._fp8:
            witnesses = [vector for clipping in clippings for vector in clipping.witnesses()]
            skip = self._fp8.overflowed_anywhere(witnesses, skip)
        if found_inf is not None:
            # The scaler reads it back, to lower its scale.
            self._set_auxiliary_var("found_inf", skip)
        elif skip:
            _log.warning("fp4.AdamW skips a step: a gradient holds NaN or Inf, here or on another rank.")
        return skip

    def _apply(self, group: _Group, updates: list[Update]) -> None:
        betas, base_rate = self._betas(group), float(self.get_lr())
        epsilon, decay = self._setting(group, "epsilon"), self._setting(group, "weight_decay")
        for update in updates:
            parameter, name = update.parameter, update.parameter.name
            moments = self._states.get(name) or self._states.setdefault(name, State.start(parameter, betas))
            moments.betas, moments.half_weight = betas, parameter.dtype != paddle.float32
            inputs = {"weight": parameter, "master": self._master_of(parameter), "factor": update.factor}
            rate = base_rate * self._rate_ratio(parameter)
            decays = self._apply_decay_param_fun is None or self._apply_decay_param_fun(name)
            step = moments.step + 1
            correction = math.sqrt(1 - betas[1] ** step)
            blocks.run(
                "adamw",
                inputs | moments.moments() | blocks.as_inputs("gradient", update.gradient),
                beta1=betas[0],
                beta2=betas[1],
                step_size=rate * correction / (1 - betas[0] ** step),
                epsilon=epsilon * correction,
                decay=rate * decay if decays else 0.0,
                # Not the name nor the rank, which differ between the replicas of a tied or shared weight.
                seed=step,
            )
            moments.step = step

    def _master_of(self, parameter: Tensor) -> Tensor | None:
        if not state.needs_master(parameter):
            return None
        if parameter.name not in self._master_weights:
            self._master_weights[parameter.name] = state.master_copy(parameter.name, parameter)
        return self._master_weights[parameter.name]

    def _rate_ratio(self, parameter: Tensor) -> float:
        own = (getattr(parameter, "optimize_attr", None) or {}).get("learning_rate", 1)
        return float(own) * (float(self._lr_ratio(parameter)) if self._lr_ratio else 1)


def _gradient_of(parameter: Tensor) -> Tensor | None:
    main = getattr(parameter, "main_grad", None)
    return parameter._grad_ivar() if main is None else main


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
    if kept_gradient(parameter):
        raise RuntimeError(
            f"{parameter.name} has a full gradient beside its FP8 one. Call use_fp8_gradients before "
            "DataParallel wraps the model, and leave mp_fused_linear_param_grad_add off."
        )
