"""The states and master weights of all of an optimizer's parameters."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from typing import Any, NamedTuple

import paddle
from paddle import Tensor

from paddle_fp4.optim import state
from paddle_fp4.optim.state import Betas, ParameterState, StateDict
from paddle_fp4.paddle_api.amp import exact_ops
from paddle_fp4.paddle_api.pipeline import has_stages, is_shared_by_stages
from paddle_fp4.paddle_api.tensors import has_data

_log = logging.getLogger("paddle_fp4")


class LoadedState(NamedTuple):
    states: dict[str, ParameterState]
    masters: dict[str, Tensor]
    undecided: set[str]  # parameters with no saved state, which another rank may be the one to update


class StateStore:
    """Keyed by name, because under `split_param` a flat slice takes a parameter's place and name."""

    def __init__(self, parameters: list[Tensor], masters: dict[str, Tensor]) -> None:
        self.states: dict[str, ParameterState] = {}
        self.masters = masters
        # Sharding stage 2 leaves the optimizer every parameter, and gives it gradients for only some.
        self.updates_only_some = False
        # The weights that pipeline stages share are marked by the first step, or earlier by a Trainer.
        self.knows_shared_weights = False
        self._unsliced = {parameter.name: parameter for parameter in parameters}
        self._undecided: set[str] = set()

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        """`deepcopy` gives parameters new names."""
        vars(self).update(attributes)
        for old, parameter in list(self._unsliced.items()):
            self._unsliced[parameter.name] = self._unsliced.pop(old)
            if old in self.states:
                self.states[parameter.name] = self.states.pop(old)
            if old in self.masters:
                self.masters[parameter.name] = state.master_copy(parameter.name, self.masters.pop(old))

    def is_slice(self, parameter: Tensor) -> bool:
        return self._unsliced.get(parameter.name, parameter) is not parameter

    def state_of(self, parameter: Tensor, betas: Betas) -> ParameterState:
        """Return a parameter's state, which starts from zeros."""
        name = parameter.name
        if name not in self.states:
            if name in self._undecided:
                _warn_of_absent([name])
            self.states[name] = ParameterState.zeros(parameter, self._should_pack(parameter), betas)
        if (shape := self.states[name].moment2.shape) != parameter.shape:
            raise ValueError(
                f"{name} has the shape {parameter.shape}, and its moments {shape}. "
                "The state is from another model or parallel layout."
            )
        return self.states[name]

    def master_of(self, parameter: Tensor) -> Tensor | None:
        """Return a parameter's float32 master weight, or None if it needs none."""
        name = parameter.name
        if not _needs_master(parameter, self.states[name].packed):
            self.masters.pop(name, None)  # Sharding stage 2 makes one for every weight.
        elif name not in self.masters:
            self.masters[name] = state.master_copy(name, parameter)
        return self.masters.get(name)

    def expose_stock_forms(self, parameters: Iterable[Tensor], on_host: bool) -> None:
        """Have `entries` give these parameters' states in stock AdamW's form.

        A bf16 weight is saved as its own master weight, since PaddleFormers restores weights from those.
        """
        for parameter in parameters:
            if (parameter_state := self.states.get(parameter.name)) and not parameter_state.stock_form:
                with exact_ops():
                    is_16_bit = has_data(parameter) and parameter_state.weight_is_16_bit
                    weight = parameter if is_16_bit and self.master_of(parameter) is None else None
                    parameter_state.expose_stock_form(parameter.name, weight, on_host)

    def read_back_stock_forms(self) -> None:
        for name, parameter_state in self.states.items():
            if exposed := parameter_state.stock_form:
                # A slice, which is flat, may have been packed before its weight was marked as shared.
                shared = parameter_state.moment2.ndim == 1 and is_shared_by_stages(self._unsliced.get(name))
                if shared and exposed.master is not None:
                    self.masters[name] = state.master_copy(name, exposed.master)
                parameter_state.read_back_stock_form(unpack=shared)

    def entries(self) -> dict[str, Any]:
        entries: dict[str, Any] = {}
        masters = dict(self.masters)
        for name, parameter_state in self.states.items():
            entries |= parameter_state.entries(name)
            if parameter_state.stock_form and parameter_state.stock_form.master is not None:
                masters[name] = parameter_state.stock_form.master
        return entries | ({"master_weights": masters} if masters else {})

    def read(
        self, entries: StateDict, parameters: Iterable[tuple[Tensor, Betas]], suffix: str | None
    ) -> LoadedState:
        """Check and copy a state of either form. Stock AdamW puts its own `name` after a parameter's."""
        saved = state.by_parameter(entries)
        saved_masters = entries.get("master_weights") or {}
        states, masters = {}, {}
        absent, undecided = [], set()
        for parameter, betas in parameters:
            name = parameter.name
            packed = self._should_pack(parameter)
            # A slice is empty until the first step, so it is not yet known which of them this rank has.
            shape = parameter.shape if has_data(parameter) else None
            if (fields := saved.pop(name, None) or saved.pop(f"{name}_{suffix}", None)) is None:
                if shape is None or self.updates_only_some:
                    undecided.add(name)
                elif not parameter.stop_gradient:
                    absent.append(name)
            elif "beta1_pow_acc" in fields:
                is_16_bit = parameter.dtype != paddle.float32
                states[name] = state.read_stock(name, fields, shape, packed, betas, is_16_bit)
                if packed and self.is_slice(parameter) and has_stages() and not self.knows_shared_weights:
                    # It may turn out to be a shared weight, whose state must not be rounded.
                    master = None if _needs_master(parameter, packed) else saved_masters.get(name)
                    states[name].stock_form = state.stock_form_on_host(name, fields, master)
            else:
                states[name] = state.read_own(name, fields, shape)
                packed = states[name].packed
            if name in saved_masters and _needs_master(parameter, packed):
                masters[name] = state.master_copy(name, saved_masters[name])
        if absent and saved:
            raise ValueError(
                f"The state has nothing for {absent[0]}, and has entries for {next(iter(saved))}, which the "
                "optimizer lacks. Paddle names parameters in order of creation: build the model as before."
            )
        if absent and (states or self.states):
            _warn_of_absent(absent)
        return LoadedState(states, masters, undecided if states else set())

    def replace(self, loaded: LoadedState) -> None:
        self._undecided = loaded.undecided
        # In place, since the FP8 gradients hold one dict and fleet the other.
        self.states.clear()
        self.states.update(loaded.states)
        self.masters.clear()
        self.masters.update(loaded.masters)

    def _should_pack(self, parameter: Tensor) -> bool:
        unsliced = self._unsliced.get(parameter.name, parameter)
        # Two pipeline stages cut a tied weight at different places, so they would round it differently.
        tied_slice = unsliced is not parameter and is_shared_by_stages(unsliced)
        return not state.is_small(unsliced) and not tied_slice


def _needs_master(parameter: Tensor, packed: bool) -> bool:
    return bool(parameter.dtype == paddle.float16 or (parameter.dtype == paddle.bfloat16 and not packed))


def _warn_of_absent(names: list[str]) -> None:
    others = f" and {len(names) - 1} more trained parameters" if len(names) > 1 else ""
    _log.warning(
        f"The loaded optimizer state has nothing for {names[0]}{others}. Their moments start from zero, "
        "which is right only if this rank had never updated them."
    )
