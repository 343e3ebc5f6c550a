"""An unquantized language model that a Trainer's model is compared with."""

from __future__ import annotations

import copy
import importlib
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import paddle
from paddle import Tensor
from paddle.distributed.communication.group import Group

from paddle_fp4.config import files
from paddle_fp4.config.errors import ConfigError
from paddle_fp4.core.recipe import PRESETS
from paddle_fp4.integrations import hub
from paddle_fp4.integrations.libraries import PADDLENLP, WITH_TRAINER
from paddle_fp4.integrations.torch_weights import has_torch_weights, save_as_paddle
from paddle_fp4.nn.base import QuantizedLinear
from paddle_fp4.nn.divergence import mean_divergence
from paddle_fp4.paddle_api.fleet import fleet_group
from paddle_fp4.paddle_api.layers import hook_tables_of

# What a config says of how a model runs, and not of which model it is.
_RUNNING_KEYS = (
    *(
        "tensor_parallel_degree",
        "tensor_model_parallel_size",
        "tensor_parallel_rank",
        "tensor_parallel_output",
    ),
    *("sequence_parallel", "seq_length", "max_sequence_length", "use_cache", "dtype"),
    *("use_flash_attention", "_attn_implementation", "fuse_rms_norm", "use_fused_rms_norm", "use_fused_rope"),
)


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
    def __init__(self, model: Any, student: Any) -> None:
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
        return Teacher(_twin(student, lambda parameter: parameter.stop_gradient), student)

    @staticmethod
    def unquantized(student: Any) -> Teacher:
        """The student's own parameters, whatever becomes of them."""
        return Teacher(_twin(student, lambda _: True), student)

    @staticmethod
    def named(name: str, student: Any) -> Teacher:
        try:
            return Teacher(_load(hub.find_model(name), student), student)
        except ConfigError as error:
            raise ConfigError(f"fp4_distill: {error}") from None

    def compare(
        self, compute_loss: Any, model: Any, inputs: Any, *args: Any, **named: Any
    ) -> tuple[Any, Tensor]:
        """Return what a Trainer's `compute_loss` does, and the KL from the teacher on the target tokens."""
        whole, outputs = dict(inputs), []  # `compute_loss` may take the labels out.
        hook = head_of(self._student).register_forward_post_hook(lambda _, __, y: outputs.append(y))
        try:
            result = compute_loss(model, inputs, *args, **named)
        finally:
            hook.remove()
        logits, places = self._targets(outputs, whole)
        group = fleet_group() if logits.shape[1] < self._student.config.vocab_size else None
        return result, mean_divergence(logits, places, self._predictor(compute_loss, whole), group)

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


def _twin(model: Any, is_shared: Callable[[Tensor], bool]) -> Any:
    """A copy without the hooks, which are the student's: NEFTune's noise, or sharding's waits."""
    memo: dict[int, Any] = {
        id(parameter): parameter for parameter in model.parameters() if is_shared(parameter)
    }
    for layer in model.sublayers(include_self=True):
        if isinstance(layer, QuantizedLinear) and layer.packed_weight is not None:
            raise ConfigError("fp4_distill needs the unquantized weights, which a frozen model has dropped")
        memo |= {id(table): type(table)() for table in hook_tables_of(layer)}
        shared = (v for key, v in vars(layer).items() if isinstance(v, Group) or key in ("config", "site"))
        memo |= {id(value): value for value in shared}
    return copy.deepcopy(model, memo)


def _load(folder: str, student: Any) -> Any:
    own = student.model if hasattr(student, "lora_config") else student
    if Path(folder, hub.ADAPTER_CONFIG).is_file():
        raise ConfigError(f"{folder} is an adapter. Merge it first, with `export --recipe off`.")
    stored = files.read_config(Path(folder, "config.json"))
    if "quant_method" in (stored.get("quantization_config") or {}):
        raise ConfigError(f"{folder} is quantized. Give the model that it was made from.")
    packages = (base.__module__.partition(".")[0] for base in type(own).__mro__)
    if (package := next((name for name in packages if name in WITH_TRAINER), None)) is None:
        raise ConfigError(
            f"only a library's model can have another as its teacher, not a {type(own).__name__}"
        )
    cls = type(own) if stored.get("model_type") == own.config.model_type else _class_of(stored, package)
    config = cls.config_class.from_pretrained(folder)
    if config.vocab_size != own.config.vocab_size:
        raise ConfigError(
            f"{folder} has vocab_size={config.vocab_size}, and the model {own.config.vocab_size}. "
            "A teacher needs the same tokenizer and size."
        )
    for key in _RUNNING_KEYS:
        if hasattr(own.config, key):
            setattr(config, key, getattr(own.config, key))
    with tempfile.TemporaryDirectory() as converted:
        if package == PADDLENLP.package and has_torch_weights(folder):
            save_as_paddle(Path(converted), folder, cls)
            folder = converted
        return cls.from_pretrained(folder, config=config, dtype=config.dtype)


def _class_of(config: dict[str, Any], package: str) -> Any:
    name = str((config.get("architectures") or [config.get("model_type")])[0])
    if not hasattr(models := importlib.import_module(f"{package}.transformers"), name):
        raise ConfigError(f"{package} has no model {name}")
    return getattr(models, name)
