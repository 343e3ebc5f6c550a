"""An unquantized language model that a Trainer's model is compared with."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import paddle
from paddle import Tensor
from paddle.distributed.communication.group import Group

from paddle_fp4.config.errors import ConfigError
from paddle_fp4.core.recipe import PRESETS
from paddle_fp4.nn.base import QuantizedLinear
from paddle_fp4.nn.divergence import mean_divergence
from paddle_fp4.paddle_api.fleet import fleet_group
from paddle_fp4.paddle_api.layers import hook_tables_of


class _AtHead(Exception):
    """Ends the teacher's pass before it makes every token's logits. It holds the head's arguments."""


def _stop(hidden: Tensor, *args: Any, **named: Any) -> NoReturn:
    raise _AtHead(hidden, args, named)


def head_of(model: paddle.nn.Layer) -> Any:
    heads = [layer for name, layer in model.named_sublayers() if name.rpartition(".")[2] == "lm_head"]
    if len(heads) != 1:
        raise ConfigError(
            f"fp4_distill needs a model with one lm_head, and {type(model).__name__} has {len(heads)}"
        )
    return heads[0]


class Teacher:
    def __init__(self, model: Any, student: Any, borrowed: Sequence[Tensor] = ()) -> None:
        """`borrowed` are the student's frozen parameters that `model` holds too."""
        self._borrowed = list(borrowed)
        self._model, self._student, self._head = model, student, head_of(model)
        for layer in model.sublayers(include_self=True):
            layer.training = False  # `eval` would switch Paddle's tracer too.
            if isinstance(layer, QuantizedLinear):
                layer.switch(PRESETS["off"])
        self._project, vars(self._head)["forward"] = self._head.forward, _stop
        self._gathers = getattr(getattr(self._head, "config", None), "sequence_parallel", False)
        if self._gathers:  # once, and not for each piece
            self._head.config = copy.copy(self._head.config)
            self._head.config.sequence_parallel = False

    @staticmethod
    def at_start(student: Any) -> Teacher:
        """The student as it is now. Only the parameters that training will change are copied."""
        rewritten = {id(weight) for weight in _rewritten_weights(student)}
        frozen = {id(p): p for p in student.parameters() if p.stop_gradient and id(p) not in rewritten}
        return Teacher(
            _twin(student, lambda parameter: id(parameter) in frozen), student, list(frozen.values())
        )

    @staticmethod
    def unquantized(student: Any) -> Teacher:
        """The student's own parameters, whatever becomes of them."""
        return Teacher(_twin(student, lambda _: True), student)

    def compare(
        self, compute_loss: Any, model: Any, inputs: Any, *args: Any, **named: Any
    ) -> tuple[Any, Tensor]:
        """Return what a Trainer's `compute_loss` does, and the KL from the teacher on the target tokens."""
        self._copy_unfrozen()
        whole, outputs = dict(inputs), []  # `compute_loss` may take the labels out.
        hook = head_of(self._student).register_forward_post_hook(lambda _, __, y: outputs.append(y))
        try:
            result = compute_loss(model, inputs, *args, **named)
        finally:
            hook.remove()
        logits, places = self._targets(outputs, whole)
        group = fleet_group() if logits.shape[1] < self._student.config.vocab_size else None
        return result, mean_divergence(logits, places, self._predictor(compute_loss, whole), group)

    def _copy_unfrozen(self) -> None:
        """A parameter that has been unfrozen is about to change."""
        copies = {id(p): copy.deepcopy(p) for p in self._borrowed if not p.stop_gradient}
        if not copies:
            return
        self._borrowed = [parameter for parameter in self._borrowed if id(parameter) not in copies]
        for layer in self._model.sublayers(include_self=True):
            for name, parameter in list(layer.named_parameters(include_sublayers=False)):
                if id(parameter) in copies:
                    setattr(layer, name, copies[id(parameter)])

    def _targets(self, outputs: list[Any], inputs: dict[str, Any]) -> tuple[Tensor, Tensor]:
        if len(outputs) != 1 or not isinstance(outputs[0], Tensor):
            raise ConfigError("fp4_distill needs the logits, from one call of lm_head in each compute_loss")
        logits, labels = outputs[0].flatten(0, -2), inputs.get("labels")
        if not isinstance(labels, Tensor) or labels.size != logits.shape[0]:
            raise ConfigError(
                'fp4_distill needs a batch with "labels", one for each token, to find the targets'
            )
        is_target = (labels >= 0) & (labels != getattr(self._student.config, "ignore_index", -1))
        if inputs.get("loss_mask") is not None:
            is_target &= inputs["loss_mask"].reshape(labels.shape).astype("bool")
        return logits, is_target.flatten().nonzero().flatten()

    @paddle.no_grad()
    def _predictor(self, compute_loss: Any, inputs: dict[str, Any]) -> Callable[[Tensor], Tensor]:
        try:
            compute_loss(self._model, inputs)
        except _AtHead as reached:
            hidden, args, named = reached.args
        else:
            raise ConfigError("fp4_distill needs the teacher's logits, and it did not call its lm_head")
        if self._gathers:
            parts: list[Tensor] = []
            paddle.distributed.all_gather(parts, hidden, group=fleet_group())
            hidden = paddle.concat(parts)
        rows = hidden.flatten(0, -2)
        return lambda places: self._project(rows.gather(places).unsqueeze(0), *args, **named).squeeze(0)


def _rewritten_weights(model: Any) -> list[Tensor]:
    """PiSSA changes a frozen base weight at its first call, and LoRA-GA at its start and at each load."""
    has_loraga = getattr(getattr(model, "lora_config", None), "loraga", False)
    adapted = (layer for layer in model.sublayers() if hasattr(layer, "lora_A"))
    return [layer.weight for layer in adapted if has_loraga or getattr(layer, "pissa", False)]


def _twin(model: Any, is_shared: Callable[[Tensor], bool]) -> Any:
    """A copy without the hooks, which are the student's: NEFTune's noise, or sharding's waits."""
    memo: dict[int, Any] = {
        id(parameter): parameter for parameter in model.parameters() if is_shared(parameter)
    }
    for layer in model.sublayers(include_self=True):
        if isinstance(layer, QuantizedLinear) and layer.packed_weight is not None:
            raise ConfigError("fp4_distill needs the unquantized weights, which a frozen model has dropped")
        memo |= {id(table): type(table)() for table in hook_tables_of(layer)}
        shared = (
            v for key, v in vars(layer).items() if isinstance(v, Group) or key in ("config", "fp4_config")
        )
        memo |= {id(value): value for value in shared}
        # A long rope's tables can be larger than the weights.
        tables = (getattr(layer, name, None) for name in ("cos_cached", "sin_cached"))
        memo |= {id(table): table for table in tables if table is not None}
    return copy.deepcopy(model, memo)
