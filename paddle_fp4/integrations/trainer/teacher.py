"""The teacher in distillation: an unquantized language model that the Trainer's model is compared with."""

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


class _ReachedHead(Exception):
    """Ends the teacher's pass before it computes every token's logits. It holds the head's arguments."""


def _stop(hidden: Tensor, *args: Any, **named: Any) -> NoReturn:
    raise _ReachedHead(hidden, args, named)


def head_of(model: paddle.nn.Layer) -> Any:
    heads = [layer for name, layer in model.named_sublayers() if name.rpartition(".")[2] == "lm_head"]
    if len(heads) != 1:
        raise ConfigError(
            f"fp4_distill needs a model with one lm_head, and {type(model).__name__} has {len(heads)}"
        )
    return heads[0]


class Teacher:
    """Computes its logits only for target tokens, and in chunks, so it never holds them all."""

    def __init__(self, model: Any, student: Any, shared_parameters: Sequence[Tensor] = ()) -> None:
        """`shared_parameters` are the student's frozen parameters that `model` holds too."""
        self._shared = list(shared_parameters)
        self._model, self._student, self._head = model, student, head_of(model)
        for layer in model.sublayers(include_self=True):
            layer.training = False  # `eval` would switch Paddle's tracer too.
            if isinstance(layer, QuantizedLinear):
                layer.switch(PRESETS["off"])
        self._head_forward = self._head.forward
        vars(self._head)["forward"] = _stop
        self._is_sequence_parallel = getattr(getattr(self._head, "config", None), "sequence_parallel", False)
        if self._is_sequence_parallel:
            # The tokens are gathered once for all chunks, so the head must not gather them again.
            self._head.config = copy.copy(self._head.config)
            self._head.config.sequence_parallel = False

    @staticmethod
    def at_start(student: Any) -> Teacher:
        """Return a teacher with the student's weights as they are now.

        Only the parameters that training will change are copied.
        """
        rewritten = {id(weight) for weight in _rewritten_weights(student)}
        frozen = {id(p): p for p in student.parameters() if p.stop_gradient and id(p) not in rewritten}
        return Teacher(
            _copy_without_hooks(student, lambda parameter: id(parameter) in frozen),
            student,
            list(frozen.values()),
        )

    @staticmethod
    def unquantized(student: Any) -> Teacher:
        """Return a teacher that shares all the student's parameters, and so follows its training."""
        return Teacher(_copy_without_hooks(student, lambda _: True), student)

    def compare(
        self, compute_loss: Any, model: Any, inputs: Any, *args: Any, **named: Any
    ) -> tuple[Any, Tensor]:
        """Return what a Trainer's `compute_loss` does, and the KL from the teacher on the target tokens."""
        self._copy_unfrozen()
        all_inputs = dict(inputs)  # `compute_loss` may take the labels out.
        outputs: list[Any] = []
        hook = head_of(self._student).register_forward_post_hook(lambda _, __, y: outputs.append(y))
        try:
            result = compute_loss(model, inputs, *args, **named)
        finally:
            hook.remove()
        logits, positions = self._targets(outputs, all_inputs)
        group = fleet_group() if logits.shape[1] < self._student.config.vocab_size else None
        return result, mean_divergence(
            logits, positions, self._logits_function(compute_loss, all_inputs), group
        )

    def _copy_unfrozen(self) -> None:
        """Copy each shared parameter that has been unfrozen, before training changes it."""
        copies = {id(p): copy.deepcopy(p) for p in self._shared if not p.stop_gradient}
        if not copies:
            return
        self._shared = [parameter for parameter in self._shared if id(parameter) not in copies]
        for layer in self._model.sublayers(include_self=True):
            for name, parameter in list(layer.named_parameters(include_sublayers=False)):
                if id(parameter) in copies:
                    setattr(layer, name, copies[id(parameter)])

    def _targets(self, outputs: list[Any], inputs: dict[str, Any]) -> tuple[Tensor, Tensor]:
        """Return the student's logits as rows, and the positions of the target tokens among them."""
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
    def _logits_function(self, compute_loss: Any, inputs: dict[str, Any]) -> Callable[[Tensor], Tensor]:
        """Run the teacher up to its head. Return a function from token positions to their logits."""
        try:
            compute_loss(self._model, inputs)
        except _ReachedHead as reached:
            hidden, args, named = reached.args
        else:
            raise ConfigError("fp4_distill needs the teacher's logits, and it did not call its lm_head")
        if self._is_sequence_parallel:
            parts: list[Tensor] = []
            paddle.distributed.all_gather(parts, hidden, group=fleet_group())
            hidden = paddle.concat(parts)
        rows = hidden.flatten(0, -2)

        def logits_at(positions: Tensor) -> Tensor:
            return self._head_forward(rows.gather(positions).unsqueeze(0), *args, **named).squeeze(0)

        return logits_at


def _rewritten_weights(model: Any) -> list[Tensor]:
    """PiSSA changes a frozen base weight at its first call, and LoRA-GA at its start and at each load."""
    has_loraga = getattr(getattr(model, "lora_config", None), "loraga", False)
    adapted = (layer for layer in model.sublayers() if hasattr(layer, "lora_A"))
    return [layer.weight for layer in adapted if has_loraga or getattr(layer, "pissa", False)]


def _copy_without_hooks(model: Any, is_shared: Callable[[Tensor], bool]) -> Any:
    """Copy a model, sharing the chosen parameters, and without hooks such as NEFTune's or sharding's."""
    # `deepcopy` takes what it finds in its memo in place of a copy.
    memo: dict[int, Any] = {
        id(parameter): parameter for parameter in model.parameters() if is_shared(parameter)
    }
    for layer in model.sublayers(include_self=True):
        if isinstance(layer, QuantizedLinear) and layer.packed_weight is not None:
            raise ConfigError("fp4_distill needs the unquantized weights, which a frozen model has dropped")
        memo |= {id(table): type(table)() for table in hook_tables_of(layer)}
        for key, value in vars(layer).items():
            if isinstance(value, Group) or key in ("config", "fp4_config"):
                memo[id(value)] = value
        # The RoPE tables of a long context can be larger than the weights.
        tables = (getattr(layer, name, None) for name in ("cos_cached", "sin_cached"))
        memo |= {id(table): table for table in tables if table is not None}
    return copy.deepcopy(model, memo)
